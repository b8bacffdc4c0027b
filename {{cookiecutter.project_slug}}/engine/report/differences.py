"""How runs differ in their config and in their saved code."""

import difflib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.config import secrets
from engine.report import table
from engine.report.entries import Entry, differing_keys
from engine.storage import code
from engine.storage.sources import Sources


def between(one: Entry, two: Entry) -> str:
    """Return the keys that differ, and then a unified diff of the code."""

    def shown(entry: Entry, key: str) -> str:
        found = entry.config.get(key)
        return repr(found) if isinstance(found, float) else table.text(entry, key) or "(not set)"

    keys = [f"  {k}: {shown(one, k)} -> {shown(two, k)}" for k in differing_keys([one, two])]
    heading = f"From {one.name} to {two.name}, the config"
    config = [f"{heading} changes:", *keys] if keys else [f"{heading} is the same."]
    return "\n".join([*config, *_code_lines(one, two)])


def _code_lines(one: Entry, two: Entry) -> Iterator[str]:
    old, new = _sources(one), _sources(two)
    if old is None or new is None:
        yield f"The code cannot be compared: {(two if old else one).name} has no saved copy."
        return
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    yield "The code changes:" if names else "The code is the same."
    for name in sorted(names, key=lambda name: name.startswith("engine/")):  # one's own first
        texts = [each.get(name, b"").decode(errors="replace") for each in (old, new)]
        if not name.endswith(".py"):  # A program's config file may hold a token.
            texts = secrets.masked(texts)
        a, b = (secrets.masked_text(text).splitlines() for text in texts)
        lines = list(difflib.unified_diff(a, b, f"a/{name}", f"b/{name}", lineterm=""))
        yield from lines or [f"{name} differs only in its line ends, or is empty."]


def _sources(entry: Entry) -> Sources | None:
    copy = entry.run and entry.run.saved_code()
    return _read(copy) if copy else None


@functools.lru_cache(maxsize=8)  # a sweep's trials share one copy
def _read(copy: Path) -> Sources:
    return code.executed(code.read(copy))


def doubts(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield a warning for each mean that hides more than a change of seed or fold."""
    for entry in entries:
        first, *others = members = entry.members or [entry]
        if not others:
            continue
        keys = differing_keys(members)
        if len({each.values(keys) for each in members}) < len(members):
            yield f"The mean for {entry.name} counts runs with the same seed and config twice."
        for other in others:
            old, new = _sources(first), _sources(other)
            if old and new and (names := code.differences(old, new, first.config["task"])):
                yield (
                    f"The mean for {entry.name} is over different code: {names[0]} differs "
                    f"between {first.path} and {other.path}."
                )
                break
