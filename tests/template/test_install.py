"""`make wheels` and `make setup`, with made-up packages in a folder for an index."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pip
import pytest

from harness import TEMPLATE, commit

OTHER = f"3.{sys.version_info.minor + 1}"
HAVE = "node $(shell touch x) `touch y`.txt"
PYPROJECT = """
[project]
name = "mine"
version = "1"
dependencies = ["torch>=2", "vision", "old>=2", "files[http]", {}]
optional-dependencies = {{dev = [], slurm = ["jobs"]}}
[build-system]
requires = ["builder"]
build-backend = "builder"
"""
# A build backend that hands out the wheel which lies in the source folder.
BUILDER = """
import glob, shutil
def build_wheel(folder, *_, **__):
    (name,) = glob.glob("*.whl")
    shutil.copy(name, folder)
    return name
build_editable = build_wheel
"""


def wheel(folder, name, version, *needs, code="", tag="py3-none-any"):
    about = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    about += [f"Requires-Dist: {each}" for each in needs]
    about += [f"Provides-Extra: {each}" for each in ("http", "dev", "slurm")]
    Path(folder).mkdir(exist_ok=True)
    path, info = Path(folder, f"{name}-{version}-{tag}.whl"), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as file:
        file.writestr(f"{name}/__init__.py", f"version = {version!r}\n{code}")
        file.writestr(f"{info}/METADATA", "\n".join(about))
        file.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}")
        file.writestr(f"{info}/RECORD", "")
    return path


def lend_pip(site):
    """Give the node our own pip, and the index a wheel that stands for it."""
    (site / "pip").symlink_to(pip.__path__[0])
    code = f"__path__, __file__, __version__ = {pip.__path__, pip.__file__, pip.__version__}"
    wheel("index", "pip", pip.__version__, code=code)


@pytest.fixture(autouse=True)
def machines(monkeypatch):
    """A project, an index, and a node whose Python is a venv with a special build of torch."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "MAKE", "PYTHON"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PATH", f"{Path('node/bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    for name in ("jobs", "client", "newer", "older"):
        wheel("index", name, "1")
    for version in ("1", "2"):
        wheel("index", "old", version)
        wheel("index", "files", version, "client; extra == 'http'")
    for version in ("2.11.0", "2.14.0"):
        wheel("index", "torch", version)
        wheel("index", "vision", version, f"torch=={version}")
    wheel("index", "builder", "1", code=BUILDER)

    venv.create("node", symlinks=True)
    lend_pip(site := next(Path("node").glob("lib/*/site-packages")))
    torch = wheel("special", "torch", "2.11.0+cu128")
    for path in (torch, *Path("index").glob("old-1-*"), *Path("index").glob("files-1-*")):
        zipfile.ZipFile(path).extractall(site)
    (site / "builder.py").write_text("raise SystemExit('too old to build with')")

    Path("project/engine/cli").mkdir(parents=True)
    Path("project/engine/cli/make.py").touch()  # The real one writes the schemas, with pydantic.
    for name in ("engine/install.py", ".gitignore"):
        shutil.copy(TEMPLATE / name, Path("project", name))
    shutil.copy(TEMPLATE / "Makefile", "project")  # its only Jinja is in a value that is not used
    Path("project", HAVE).write_text("# a node\nTorch==2.11.0+cu128\nold==1\nfiles==1\n")


def needs(*more):
    Path("project/pyproject.toml").write_text(PYPROJECT.format(", ".join(map(repr, more))))
    own = ["torch>=2", "vision", "old>=2", "files[http]", "jobs; extra == 'slurm'"]
    wheel("project", "mine", "1", *own, *more)


def make(*arguments, status=0, online=False):
    index = {"PIP_FIND_LINKS": str(Path("index").absolute())} if online else {}
    command = ["make", "-s", "-C", "project", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | index)
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    return done.stderr


def gathered():
    return {"-".join(path.name.split("-")[:2]) for path in Path("project/wheels").iterdir()}


def versions(python, *names):
    code = f"for name in {names}: print(__import__(name).version)"
    return subprocess.check_output([python, "-c", code], text=True).split()


def test_a_node_gets_only_what_it_lacks_and_keeps_its_torch():
    wheel("source-1", "source", "1")
    Path("source-1/pyproject.toml").write_text(PYPROJECT[PYPROJECT.index("[build-system]") :])
    shutil.make_archive("index/source-1", "gztar", ".", "source-1")
    needs("source")
    make("wheels", f"HAVE={HAVE}", "EXTRAS=slurm", online=True)
    assert gathered() == {"builder-1", "client-1", "jobs-1", "old-2", "source-1", "vision-2.11.0"}
    commit("project")
    assert not subprocess.check_output(["git", "-C", "project", "ls-files", "wheels", "x", "y"])

    for path in Path("index").glob("*-2.14.0-*"):  # left from gathering for another machine
        shutil.copy(path, "project/wheels")
    said = make("setup", "EXTRAS=slurm")
    assert said == "Installing from wheels/, on top of torch 2.11.0+cu128.\nInstalled.\n"
    found = versions("project/.venv/bin/python", "torch", "vision", "old", "source", "jobs", "mine")
    assert found == ["2.11.0+cu128", "2.11.0", "2", "1", "1", "1"]
    assert versions("node/bin/python", "old") == ["1"]


def test_files_and_markers_follow_the_stated_python():
    needs("binary", f"newer; python_version >= '{OTHER}'", f"older; python_version < '{OTHER}'")
    for minor in (sys.version_info.minor, sys.version_info.minor + 1):
        wheel("index", "binary", f"{99 - minor}", tag=f"cp3{minor}-none-any")
    make("wheels", f"HAVE={HAVE}", f"PYTHON_VERSION={OTHER}", online=True)
    assert {f"binary-{98 - sys.version_info.minor}", "newer-1"} <= gathered()
    assert "older-1" not in gathered()


def test_a_failed_setup_shows_pips_reason_and_leaves_no_environment():
    needs("absent")
    shutil.copytree("index", "project/wheels")
    said = make("setup", status=2)
    assert "No matching distribution found for absent" in said and "`make wheels` again" in said
    assert not Path("project/.venv").exists()


def test_with_an_index_setup_says_little():
    needs()
    said = make("setup", f"PYTHON={Path('node/bin/python').absolute()}", online=True)
    assert len(said.splitlines()) == 2 and versions("node/bin/python", "client") == ["1"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("HAVE=conda.txt", "conda.txt:1: expected NAME==VERSION"),
        ("HAVE=absent.txt", "HAVE: cannot read absent.txt"),
        ("PYTHON_VERSION=312", "must be a version such as 3.12"),
        ("EXTRAS=slrum", "no extra slrum, only dev, slurm"),
    ],
)
def test_a_mistake_is_named(argument, message):
    needs()
    Path("project/conda.txt").write_text("torch @ file:///build/torch\n")
    assert message in make("wheels", argument, status=2)
