"""`true` and `false`, as spelt for real parsers and read back by them."""

import subprocess
import sys
from pathlib import Path

import pytest

from engine.script.switches import spelling

ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
def truth(text): return {"true": True, "false": False}[text.lower()]
parser.add_argument("--use_aug_2", help="like --no-use_aug_3")
parser.add_argument(%s)
print(bool(parser.parse_args().use_aug))
"""
CLICK = """
import click
@click.command()
@click.option(%s)
def main(use_aug): print(use_aug)
main()
"""
ABSEIL = """
from absl import app, flags
flag = flags.DEFINE_bool("use_aug", True, "augment")
app.run(lambda _: print(flag.value))
"""
PROGRAMS = [
    ARGPARSE % "'--use_aug', action='store_true'",
    ARGPARSE % "'--use_aug', action=argparse.BooleanOptionalAction, default=True",
    ARGPARSE % "'--no-use-aug', dest='use_aug', action='store_false'",
    ARGPARSE % "'-a', '--use_aug', type=truth, default=True",
    ARGPARSE % "'--use_aug', type=truth, nargs='?', const=True, default=True",
    ARGPARSE % "'--use_aug', type=bool, default=True",
    CLICK % "'--use_aug/--no_use_aug', default=True",
    CLICK % "'--use_aug', type=bool, default=True",
    ABSEIL,
]


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_parser_reads_back_false_and_true(code):
    def run(*words):
        command = [sys.executable, "main.py", *words]
        return subprocess.run(command, capture_output=True, text=True).stdout

    Path("main.py").write_text(code)
    words = spelling("--use_aug", run("--help"), code)
    assert [run(*each) for each in words] == ["False\n", "True\n"]
