"""Imported by the tests' warm process, so that its forks find the project's engine loaded.

They also find all of the project compiled. Python's own cache goes by a file's path, and so misses
the saved code that each run and sweep imports. This one goes by the text.

The suite forks this process thousands of times, so what else each fork would repeat is done here.
"""

import ctypes
import importlib
import inspect
import os
import sys
import tempfile
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import forked_supervisor
import harness
import unattended  # noqa: F401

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


def getmodule(thing, *more, plain=inspect.getmodule):
    """pydantic asks for a frame's module, which inspect finds by searching all 6,000 of them."""
    if inspect.isframe(thing) and (known := sys.modules.get(thing.f_globals.get("__name__"))):
        return known
    return plain(thing, *more)


def use_huge_pages():
    """A fork then has far smaller page tables to copy and to free. Older kernels refuse."""
    size, collapse, madvise = 2 << 20, 25, ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, mode, _, _, _, *name = line.split()
        if mode == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(each, 16) for each in span.split("-"))
            for page in range(start + -start % size, end - size + 1, size):
                madvise(ctypes.c_void_p(page), ctypes.c_size_t(size), collapse)


SourceFileLoader.source_to_code, inspect.getmodule = source_to_code, getmodule
harness.switch_to(str(project))
for name in ("cli.train", "cli.sweep", "runner.train", "runner.submit"):
    importlib.import_module(f"engine.{name}")
importlib.import_module("engine.storage.provenance").requirements()  # which is cached
forked_supervisor.install()
tempfile.tempdir = None  # An import has cached it, and a test may set TMPDIR.
use_huge_pages()
