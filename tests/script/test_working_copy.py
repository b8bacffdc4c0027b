"""What a sweep saves of a program, and what a trial sees and leaves in its working copy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine import InputError
from engine.config.layers import Layer
from engine.config.load import resolve
from engine.script import survey, sweeping
from engine.script import working_copy as module
from engine.script.config import ScriptConfig
from engine.script.snapshot import Snapshot
from engine.script.working_copy import working_copy
from engine.storage import code, scratch

BASE = "task: script\nscript: {command: python main.py, cwd: app, metrics: {val/loss: '(.*)'}}"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def config(*overrides):
    return resolve([Layer(BASE, "c.yaml", True), *map(Layer, overrides)], ScriptConfig)


def saved(*configs):
    write({"sweep/.sweep.lock": "", "sweep/trial/trial.json": ""})
    return code.save(Path("sweep").absolute(), sweeping.sources(configs))


def shell(chosen, copy, line):
    """Run a line in a trial's working copy, and return what it prints."""
    snapshot = Snapshot.read(copy, chosen.script.cwd)
    with working_copy(chosen, snapshot, Path("sweep/trial").absolute()) as working:
        options = {"cwd": working.path(chosen.script.cwd), "env": os.environ | working.variables()}
        words = ["sh", "-ec", " ".join(map(working.word, line.split(" ")))]
        return subprocess.check_output(words, text=True, **options)


def left():
    return {str(p): p.read_bytes() for p in Path("sweep").rglob("*") if p.is_file()}


def test_a_trial_has_the_code_and_configs_of_the_start_and_todays_data():
    frozen = ["tools/main.py", "src/net.py", "conf/data/a.yaml", "exp/b.json", "data/hyps/c.yaml"]
    data = ["data/labels.json", "table.csv", "../beside/x.bin"]
    write({f"app/{name}": "1" for name in [*frozen, *data, ".git/HEAD"]})
    copy = saved(chosen := config("script.cwd=app/tools"))
    write({f"app/{name}": "2" for name in [*frozen, *data, "conf/override.yaml"]})
    Path("app/src/net.py").unlink()
    line = f"cd ..; cat {' '.join(frozen + data)} {Path('app/exp/b.json').absolute()} ; ls conf"
    assert shell(chosen, copy, line) == "11111" + "222" + "1" + "data\n"
    assert sorted(os.listdir("sweep/trial")) == ["trial.json"]


def test_outputs_stay_in_the_trial_also_over_those_of_an_earlier_run():
    earlier = {"app/out/best.pt": "old", "app/log.txt": "old", "app/main.py": ""}
    write(earlier | {"app/.gitignore": "out/"})
    copy = saved(chosen := config())
    shell(chosen, copy, "printf new > out/best.pt; printf + >> log.txt; printf 3 > ../up.bin")
    assert all(Path(name).read_text() == text for name, text in earlier.items())
    assert sorted(os.listdir("sweep/trial/work")) == ["log.txt", "out"]
    assert shell(chosen, copy, "cat out/best.pt ../up.bin") == "new3"  # as after a retry
    assert not Path("up.bin").exists()


@pytest.mark.parametrize("name", ["big.pt", "images/new.cache"])
def test_a_write_to_what_is_too_large_to_copy_stops_unless_it_is_shared(monkeypatch, name):
    monkeypatch.setattr(module, "COPY_LIMIT", 10)
    monkeypatch.setattr(survey, "MAX_DATA", 5)
    write({"app/main.py": "", "app/big.pt": "x" * 11} | {f"app/images/{n}": "y" for n in range(6)})
    os.utime("app/images", (0, 0))
    copy, top = saved(config()), name.partition("/")[0]
    assert shell(config(), copy, "cat big.pt images/5") == "x" * 11 + "y"
    with pytest.raises(InputError, match=f"changed in .*app/{top}, which is too large"):
        shell(config(), copy, f"echo long enough >> {name}")
    shell(config(f"script.shared=[{top}]"), copy, f"echo shared > {name}")
    assert Path("app", name).read_text() == "shared\n"


def test_private_files_reach_the_program_and_never_the_sweeps_folder():
    private = {"keys.py": "KEY = 'SECRET'", ".env": "SECRET", "conf/local.json": "SECRET"}
    private |= {"token.txt": "SECRET", "cloud.json": '{"private_key": "SECRET"}'}
    write({f"app/{name}": text for name, text in private.items()})
    write({"app/main.py": "import keys", "app/.gitignore": "keys.py\nlocal.json\nlog.txt"})
    write({"app/log.txt": "so far"})
    copy = saved(chosen := config())
    line = f"{sys.executable} main.py; cat {' '.join(private)}; grep -r SECRET {copy.parent} || :"
    assert shell(chosen, copy, line) == "".join(private.values())
    assert not any(b"SECRET" in content for content in left().values())
    write({"app/keys.py": "KEY = 2", "app/log.txt": "more"})
    assert Snapshot.read(copy, chosen.script.cwd).edited() == [str(Path("app/keys.py").absolute())]


def test_a_package_on_the_python_path_is_imported_as_it_was_saved(monkeypatch):
    write({"app/main.py": "import lib; print(lib.X)", "app/src/lib/__init__.py": "X = 1"})
    monkeypatch.setenv("PYTHONPATH", str(Path("app/src").absolute()))
    copy = saved(chosen := config())
    write({"app/src/lib/__init__.py": "X = 22"})
    assert shell(chosen, copy, f"{sys.executable} main.py") == "1\n"


def test_each_working_folder_of_a_sweep_keeps_its_own_program():
    write({"app/main.py": "1", "other/main.py": "2"})
    copy = saved(*(configs := [config(), config("script.cwd=other")]))
    assert [shell(each, copy, "cat main.py") for each in configs] == ["1", "2"]


def test_a_released_sweep_runs_what_it_saved_and_todays_other_files():
    write({"sweep/code/outside-program/main.py": "1", "sweep/code/outside-program/up/a.py": "2"})
    write({"app/main.py": "edited", "a.py": "edited", "app/conf/b.yaml": "3", "sweep/trial/x": ""})
    assert shell(config(), Path("sweep/code"), "cat main.py ../a.py conf/b.yaml") == "123"


def test_an_environment_and_a_run_that_the_command_names_are_linked_and_not_saved():
    others = [".venv/pyvenv.cfg", ".venv/bin/python", ".venv/lib/x.py", "old/.run.lock", "old/y.py"]
    write({f"app/{name}": "1" for name in ["main.py", "old/config.yaml", *others]})
    copy = saved(chosen := config("script.command=.venv/bin/python main.py old/config.yaml"))
    names = {path.name for path in Snapshot.read(copy, chosen.script.cwd).contents}
    assert names == {"main.py", "config.yaml"}
    assert shell(chosen, copy, f"cat {' '.join(others)}") == "11111"


def test_a_package_from_elsewhere_that_runs_with_m_is_saved(monkeypatch):
    write({"app/x": "", "lib/fitter/__init__.py": "", "lib/fitter/go.py": "print(1)"})
    monkeypatch.syspath_prepend(Path("lib").absolute())
    copy = saved(chosen := config("script.command=python -m fitter.go"))
    write({"lib/fitter/go.py": "print(22)"})
    assert shell(chosen, copy, f"{sys.executable} -m fitter.go") == "1\n"


def test_after_a_kill_links_lead_nowhere_and_the_next_attempt_goes_on():
    write({"app/main.py": "1", "app/state.json": "0", "app/.env": "SECRET", "app/own.json": "a"})
    copy, trial = saved(chosen := config()), Path("sweep/trial").absolute()
    if not (pid := os.fork()):
        with working_copy(chosen, Snapshot.read(copy, chosen.script.cwd), trial):
            (trial / "work/state.json").write_text("5")
            os._exit(0)
    os.waitpid(pid, 0)
    scratch.remove_abandoned()
    assert not any(b"SECRET" in content for content in left().values())
    write({"app/main.py": "2", "app/own.json": "b"})
    assert shell(chosen, saved(chosen), "cat main.py own.json state.json .env") == "2b5SECRET"
