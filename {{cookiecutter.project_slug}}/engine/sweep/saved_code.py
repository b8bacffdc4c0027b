"""Which code a sweep's further trials run: the saved copy, or today's."""

import logging
from dataclasses import replace
from pathlib import Path

import yaml

from engine.errors import listed
from engine.process.request import RunRequest
from engine.script.snapshot import Snapshot
from engine.script.sweeping import require_enough
from engine.storage import code, migrations
from engine.storage.sources import current_sources
from engine.sweep.records.trials import SweepFolder

log = logging.getLogger(__name__)


def copy_to_run(folder: SweepFolder, is_asked_for: bool) -> Path | None:
    """Return the sweep's saved code, if it has any. Someone else's must have been asked for."""
    copy = folder.saved_code()
    if not copy or is_asked_for:
        return copy
    saved, first_trial = code.read(copy), folder.trial_folder(0).record()
    is_unsigned = not code.is_signed(copy) and migrations.is_own_unsigned(copy, first_trial)
    if is_unsigned or code.is_own(copy, saved):
        return copy
    today = current_sources()
    own = {name: text for name, text in saved.items() if not name.startswith(code.PROGRAM)}
    edited = code.differences(code.with_current_engine(own, today), today, "")
    if own != saved:
        cwd = Path(yaml.safe_load(folder.record()["first_config"])["script"]["cwd"])
        program = Snapshot.read(copy, cwd).contents.items()
        edited += [str(p) for p, then in program if not p.is_file() or p.read_bytes() != then]
    if edited:
        raise code.not_own(folder.path, edited)
    return copy


def with_saved_code(request: RunRequest, folder: SweepFolder, copy: Path, task: str) -> RunRequest:
    """Return the request with the sweep's saved code in place of today's.

    The engine stays today's, since the driver and the trials must understand each other.
    """
    saved, today = code.read(copy), request.sources
    require_enough(saved, today)
    sources = code.with_current_engine(saved, today)
    if edited := code.differences(sources, today, task):
        log.warning(
            f"Today's code differs in {listed(edited)}. The sweep goes on with its saved "
            f"code, in {copy}. To take today's, add --new-code."
        )
    git = folder.record()["git"]
    if edited := code.differences(saved, sources, task):
        git = git | {"dirty": git["commit"] and True}
        log.warning(f"The engine has changed in {listed(edited)}. Further trials use today's.")
    return replace(request, sources=sources, provenance=request.provenance | {"git": git})
