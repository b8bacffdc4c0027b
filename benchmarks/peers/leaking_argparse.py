"""An argparse script that holds 100 MiB when it ends."""

import argparse

import psutil

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
kept = b"x" * 100 * 2**20
print("loss", parser.parse_args().seed, "MiB", psutil.Process().memory_info().rss / 2**20)
