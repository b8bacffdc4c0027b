"""`make setup` and `make wheels`. They run before anything is installed, so this needs only pip.

    install.py setup [--venv DIR] [-r FILE]    install the project, from wheels/ if that is there
    install.py wheels [-r FILE]                fill wheels/ with what another machine lacks

FILE takes the place of the project. The Make variables arrive in the environment, as text.
"""

from __future__ import annotations  # so that an old Python gets as far as the error about it

import argparse
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

WHEELS = Path("wheels")
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# The lines of pip's log that are shown: large downloads, and signs of trouble.
NOTABLE = re.compile(r"Downloading .*\(([2-9]\d\d\.\d MB|[\d.]+ GB)\)|Retrying|, but you have ")
# pip's --python-version chooses files, but still evaluates markers for the Python that runs it.
PIP_AS_VERSION = """
import platform, runpy, sys
parts = (*sys.argv.pop(1).split("."), "0")[:3]
platform.python_version, platform.python_version_tuple = lambda: ".".join(parts), lambda: parts
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["setup", "wheels"])
    parser.add_argument("--venv", type=Path)
    parser.add_argument("-r", dest="file")
    args = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 - this is whatever python3 the machine has
        sys.exit(f"{sys.executable} is Python {THIS_PYTHON}. Put 3.11 or newer first on the PATH.")
    if args.file:
        wanted = needed = ["-r", args.file]
        for_building: list[str] = []
    else:
        extras = ["dev", *os.environ.get("EXTRAS", "").replace(",", " ").split()]
        wanted = ["-e", f".[{','.join(extras)}]"]
        needed, for_building = read_project(extras)
    if args.target == "wheels":
        gather(needed, for_building)
    elif args.venv:
        install_in_venv(args.venv, wanted)
    else:
        install(sys.executable, wanted)


def read_project(extras: list[str]) -> tuple[list[str], list[str]]:
    """Return what the project needs with these extras, and what its editable install needs."""
    import tomllib  # which an older Python lacks

    pyproject = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    needed, known = (pyproject["project"][key] for key in ("dependencies", "optional-dependencies"))
    for extra in extras:
        if extra not in known:
            sys.exit(f"EXTRAS: pyproject.toml has no extra {extra}, only {', '.join(known)}.")
        needed += known[extra]
    return needed, pyproject["build-system"]["requires"]


def install_in_venv(folder: Path, wanted: list[str]) -> None:
    """With wheels/, a new environment also sees the packages of the Python that makes it."""
    python, is_layered = folder / "bin" / "python", WHEELS.is_dir()
    is_new = not folder.exists()
    try:
        if not python.exists():
            has_pip = is_layered and importlib.util.find_spec("pip")
            venv.create(folder, symlinks=True, with_pip=not has_pip)
            if is_layered:
                share_packages_with(folder)
        install(str(python), wanted)
    except BaseException:
        if is_new:  # the next attempt may well be made with another Python
            shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / "installed").touch()


def share_packages_with(folder: Path) -> None:
    """Do what --system-site-packages does, also where this Python is in a venv itself."""
    paths = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    # pip hides a plain path from its builds. addsitedir runs the .pth files that lie there.
    lines = [f"{p}\nimport site; site.addsitedir({p!r})\n" for p in paths + site.getsitepackages()]
    (packages_of(folder) / "base.pth").write_text("".join(lines))


def install(python: str, wanted: list[str]) -> None:
    """Install from the package index, or else from wheels/ and on top of any torch."""
    if not WHEELS.is_dir():
        say("Installing the dependencies. With torch, that is several GB and takes some minutes.")
        advice = "On a machine with no network, see `make wheels` in docs/installing.md."
        pip([python, "-m", "pip", "install", *wanted], advice)
    else:
        ask = "import importlib.metadata as m; print(m.version('torch'))"
        torch = subprocess.run([python, "-c", ask], capture_output=True, text=True).stdout.strip()
        say(f"Installing from {WHEELS}/" + (f", on top of torch {torch}." if torch else "."))
        offline = ["--no-index", "--find-links", str(WHEELS)]
        offline += [f"torch=={torch}"] if torch else []
        advice = (
            f"{WHEELS}/ must hold all that {sys.executable} (Python {THIS_PYTHON}) lacks. Load the "
            "environment that it was made for, and remove any .venv that was made from another. Or "
            f"run `make wheels` again. To use the package index instead, remove {WHEELS}/."
        )
        pip([python, "-m", "pip", "install", *offline, *wanted], advice)
    say("Installed.")


def gather(needed: list[str], for_building: list[str]) -> None:
    """Have pip resolve in an imitation of the other machine, and fetch what it would install."""
    version = os.environ.get("PYTHON_VERSION") or THIS_PYTHON
    if not re.fullmatch(r"3\.\d+(\.\d+)?", version):
        sys.exit(f"PYTHON_VERSION must be a version such as 3.12, not {version!r}.")
    have = read_packages(Path(name).expanduser()) if (name := os.environ.get("HAVE")) else {}
    options = ["--find-links", str(WHEELS)] if WHEELS.is_dir() else []
    advice = "Correct HAVE= or pyproject.toml."
    fetch = ["wheel", "--wheel-dir", str(WHEELS)]  # it builds a package that has only its source
    if version.split(".")[:2] != THIS_PYTHON.split("."):
        options += ["--python-version", version, "--only-binary", ":all:"]
        fetch = ["download", "--dest", str(WHEELS)]
        advice += (
            f" If a package has no wheel, run this with PYTHON= naming a Python {version}. One in "
            f"pure Python can also be built first: pip wheel --no-deps -w {WHEELS} NAME"
        )
    torch = f"torch {have['torch']} stays" if "torch" in have else "with torch, several GB"
    say(f"Gathering wheels for Python {version} ({torch}).")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        venv.create(folder, symlinks=True)
        python, tools = str(folder / "bin" / "python"), str(folder / "tools")
        newer = [sys.executable, "-m", "pip", "install", "--no-compile", "--target", tools]
        pip([*newer, "pip>=24"], "This needs a package index.")  # older ones refuse the options
        (packages_of(folder) / "tools.pth").write_text(tools)
        command = [python, "-I", "-c", PIP_AS_VERSION, version]
        dry_run = [*command, "install", "--dry-run", *options]
        # A build has an environment of its own, so what the machine has is of no use to it.
        pins = resolve([*dry_run, *for_building], folder, {}, advice) if for_building else []
        for each in (pins, resolve([*dry_run, *needed], folder, have, advice)):
            if each:
                pip([*command, *fetch, "--no-deps", *options, *each], advice)
    WHEELS.mkdir(exist_ok=True)
    sizes = [path.stat().st_size for path in WHEELS.glob("*.whl")]
    say(f"{WHEELS}/ has {len(sizes)} wheels, {sum(sizes) / 2**20:,.0f} MiB. Take it along.")


def read_packages(path: Path) -> dict[str, str]:
    """Return the version of each package in a list that pip has printed."""
    how = "On the other machine, run: python3 -m pip list --format=freeze"
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        sys.exit(f"HAVE: cannot read {path}: {error.strerror}. {how}")
    have = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if found := re.fullmatch(r"([\w.-]+)==(\d[\w.+!-]*)", line):
            have[normalised(found[1])] = found[2]
        elif line and not line.startswith(("#", "-e ")):
            sys.exit(f"{path}:{number}: expected NAME==VERSION, not {line!r}. {how}")
    return have


def resolve(dry_run: list[str], folder: Path, have: dict[str, str], advice: str) -> list[str]:
    """Return what pip would install in an environment that seems to have these packages."""
    stubs = {name: packages_of(folder) / f"{name}-{have[name]}.dist-info" for name in have}
    for name, stub in stubs.items():
        stub.mkdir()
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {have[name]}\n"
        (stub / "METADATA").write_text(metadata)
    report, kept = folder / "report.json", {"torch"} & have.keys()
    while True:
        log = pip([*dry_run, "--report", str(report), *[f"{n}=={have[n]}" for n in kept]], advice)
        # A stub cannot say what its extras need, so pip has to read the real package.
        vague = set(map(normalised, re.findall(r"(\S+) \S+ does not provide the extra", log)))
        if not (vague := (vague & have.keys()) - kept):
            break
        for name in vague:
            shutil.rmtree(stubs[name])
        kept |= vague
    return [
        as_requirement(each)
        for each in json.loads(report.read_text(encoding="utf-8"))["install"]
        if normalised(each["metadata"]["name"]) not in kept
    ]


def as_requirement(entry: dict[str, Any]) -> str:
    """Return the pin for an entry of pip's report."""
    name = entry["metadata"]["name"]
    if entry["is_direct"]:  # pip would go to that address again, whatever wheels/ holds
        sys.exit(
            f"{name} is required by its URL, which a machine with no network cannot reach. Run "
            f"`pip wheel --no-deps -w {WHEELS} URL`, and require it by its name alone."
        )
    return f"{name}=={entry['metadata']['version']}"


def pip(command: list[str], advice: str) -> str:
    """Run pip and return its log, which is shown in full only if it fails."""
    quiet = {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_PROGRESS_BAR": "off"}
    log = ""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | quiet,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            log += line
            if NOTABLE.search(line):
                say(f"  {line.strip()}")
    if process.returncode:
        sys.exit(f"{log}\npip failed. {advice}")
    return log


def packages_of(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
