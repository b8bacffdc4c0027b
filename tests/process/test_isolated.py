import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import isolated
from harness import TEMPLATE, alive, until


def test_each_call_gets_a_new_process_that_is_no_fork_of_the_caller():
    (first, parent), (second, _) = (isolated(lambda: (os.getpid(), os.getppid())) for _ in range(2))
    assert len({first, second, parent, os.getpid()}) == 4 and not alive(first)


def test_a_closure_runs_with_the_callers_folder_environment_and_output(monkeypatch, capsys):
    monkeypatch.setenv("GREETING", "hello")
    name = "you"
    assert (
        isolated(lambda end: print(os.environ["GREETING"], name + end) or os.getcwd(), "!")
        == os.getcwd()
    )
    assert capsys.readouterr().out == "hello you!\n"


def test_an_exception_comes_back_with_the_childs_traceback():
    def deep_inside():
        return {}["key"]

    with pytest.raises(KeyError, match="key") as caught:
        isolated(deep_inside)
    assert "in deep_inside" in "".join(traceback.format_exception(caught.value))


def test_what_pickles_badly_is_still_reported():
    class Picky(Exception):
        def __init__(self, one, two):
            super().__init__(one + two)

    def fail():
        raise Picky("a", "b")

    with pytest.raises(Picky, match="^ab$"):
        isolated(fail)
    with pytest.raises(TypeError, match="pickle"):
        isolated(lambda: (x for x in ()))


def test_a_100_mb_result():
    assert isolated(lambda: b"x" * 100 * 2**20) == b"x" * 100 * 2**20


@pytest.mark.parametrize(
    ("die", "how"),
    [
        (lambda: os._exit(0), "status 0"),
        (lambda: os.kill(os.getpid(), 9), "SIGKILL"),
        (sys.exit, "sys.exit"),
    ],
)
def test_a_silent_death_is_an_error(die, how):
    with pytest.raises(ChildProcessError, match=how):
        isolated(die)


def test_a_timeout_ends_the_whole_tree():
    def linger():
        Path("pid").write_text(str(subprocess.Popen(["sleep", "100"], start_new_session=True).pid))
        time.sleep(100)

    with pytest.raises(TimeoutError):
        isolated(linger, timeout=2)
    assert not alive(int(Path("pid").read_text()))
    assert isolated(abs, -1) == 1


def test_a_result_outlasts_a_lingering_thread():
    assert isolated(lambda: threading.Timer(100, print).start() or 7, timeout=2) == 7


def test_a_caller_that_has_used_openmp():
    x = torch.ones(1000, 1000)
    assert isolated(lambda: (x @ x).sum().item(), timeout=60) == (x @ x).sum().item()


def test_children_do_not_share_random_numbers():
    first, second = (isolated(lambda: (np.random.rand(), torch.rand(1).item())) for _ in range(2))
    assert first[0] != second[0] and first[1] != second[1]


def test_calls_from_threads():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: isolated(pow, n, 2), range(4))) == [0, 1, 4, 9]


def test_a_script_without_a_main_guard_runs_once_and_leaves_nothing():
    Path("script.py").write_text(
        "import os, sys\nfrom engine import isolated\nprint('top')\n"
        "def parent(): return os.getppid()\nprint(isolated(parent), 'torch' in sys.modules)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(TEMPLATE)}
    top, supervisor, has_torch = subprocess.check_output(
        [sys.executable, "script.py"], env=environment
    ).split()
    assert (top, has_torch) == (b"top", b"False")
    until(lambda: not alive(int(supervisor)), 10)


def test_a_child_does_not_inherit_the_supervisors_handler():
    assert isolated(lambda: signal.getsignal(signal.SIGCHLD)) == signal.SIG_DFL


def test_keyword_arguments():
    assert isolated(dict, fn=1, args=2, timeout=60) == {"fn": 1, "args": 2}


def test_log_records_reach_the_callers_handlers_at_its_levels(caplog):
    def work():
        logging.getLogger("mine").debug("hidden")
        logging.getLogger("mine").info("%d%% of %s", 5, threading.Lock, extra={"own": 1})
        try:
            raise KeyError("why")
        except KeyError:
            logging.exception("caught")

    with caplog.at_level(logging.INFO, "mine"):
        isolated(work)
    assert [(each.name, each.levelname) for each in caplog.records] == [
        ("mine", "INFO"),
        ("root", "ERROR"),
    ]
    assert caplog.messages[0] == f"5% of {threading.Lock}" and caplog.records[0].own == 1
    assert "KeyError: 'why'" in caplog.text


def test_records_that_the_caller_has_disabled_stay_away(caplog):
    logging.disable(logging.WARNING)
    try:
        isolated(lambda: logging.warning("quiet") or logging.error("loud"))
    finally:
        logging.disable(logging.NOTSET)
    assert caplog.messages == ["loud"]


def test_a_function_configures_logging_where_its_caller_has_not(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    isolated(lambda: logging.basicConfig(filename="own.log") or logging.warning("here"))
    assert Path("own.log").read_text() == "WARNING:root:here\n"
