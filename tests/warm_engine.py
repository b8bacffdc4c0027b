"""Imported by the tests' warm process, so that its forks find the project's engine loaded.

They also find all of the project compiled. Python's own cache goes by a file's path, and so misses
the saved code that each run and sweep imports. This one goes by the text.
"""

import importlib
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import forked_supervisor
import harness

project = Path(os.environ["WARM_PROJECT"])
compile_source = SourceFileLoader.source_to_code
compiled = {
    path.read_bytes(): SourceFileLoader("", str(path)).get_code("")
    for path in [*project.rglob("*.py"), *harness.ROOT.glob("tests/conformance/*.py")]
}


def at_path(code, path):
    inner = (at_path(each, path) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=path, co_consts=tuple(inner))


def source_to_code(loader, source, path, **options):
    if isinstance(source, bytes) and source in compiled and not options:
        return at_path(compiled[source], os.fspath(path))
    return compile_source(loader, source, path, **options)


SourceFileLoader.source_to_code = source_to_code
harness.switch_to(str(project))
for name in ("cli.train", "cli.sweep", "runner.train", "runner.submit"):
    importlib.import_module(f"engine.{name}")
forked_supervisor.install()
