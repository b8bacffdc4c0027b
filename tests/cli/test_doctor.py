import os
import signal
import subprocess
from pathlib import Path

from harness import alive, until


def start_with_helpers(cli, name):
    arguments = ["-c", cli.config("probe"), "--run-dir", name, "probe.do=deaf"]
    process = cli.start("train.py", *arguments, unattended=True)
    until(Path(name, "deaf").exists)
    return process, [int(pid) for pid in Path(name, "helpers").read_text().split()]


def test_only_leftovers_of_dead_runs_are_ended_and_only_when_asked(cli):
    (dead, leftovers), (live, busy) = (
        start_with_helpers(cli, "dead"),
        start_with_helpers(cli, "live"),
    )
    os.kill(dead.pid, signal.SIGKILL)
    dead.wait(-9)
    with subprocess.Popen(["tail", "-f", "dead/train.log"], stdout=subprocess.DEVNULL) as reader:
        try:
            listing = cli.run("doctor.py").out
            assert [f"pid {pid} " in listing for pid in leftovers + busy] == [
                True,
                True,
                False,
                False,
            ]
            assert all(map(alive, leftovers))
            cli.run("doctor.py", "--kill-orphans")
            assert not any(map(alive, leftovers)) and all(map(alive, [*busy, live.pid, reader.pid]))
        finally:
            for pid in filter(alive, [reader.pid, *busy, *leftovers]):
                os.kill(pid, signal.SIGKILL)


def test_with_a_config_it_checks_the_data_and_tries_a_step(cli):
    out = cli.run("doctor.py", "-c", cli.config("toy")).out
    assert "70 train, 21 val, 257 test" in out and "first step: loss" in out and "peak RAM" in out
    missing = "data={name: folder, path: nowhere}"
    assert (
        "is not a folder" in cli.run("doctor.py", "-c", cli.config("image"), missing, status=2).err
    )
    assert not os.listdir()
