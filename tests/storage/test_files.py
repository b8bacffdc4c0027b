import os
import shutil
from pathlib import Path

import pytest

from engine import atomic_write
from engine.errors import RunError


def test_a_file_appears_only_once_it_is_whole():
    with atomic_write(Path("model.txt")) as partial:
        partial.write_text("new")
        assert not Path("model.txt").exists()
    assert os.listdir() == ["model.txt"] and Path("model.txt").read_text() == "new"


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("model.txt").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write(Path("model.txt")) as partial:
        partial.write_text("new")
        raise ZeroDivisionError
    assert os.listdir() == ["model.txt"] and Path("model.txt").read_text() == "old"


def test_a_failure_over_another_file_names_that_file():
    with pytest.raises(RunError, match="missing.csv"), atomic_write(Path("model.txt")) as partial:
        shutil.copy("missing.csv", partial)
