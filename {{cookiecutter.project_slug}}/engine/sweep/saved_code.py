"""Which code a sweep's further trials run: the saved copy, or today's."""

import logging
from dataclasses import replace

from engine.errors import listed
from engine.process.request import RunRequest
from engine.storage import code
from engine.sweep.records.trials import SweepFolder

log = logging.getLogger(__name__)


def with_saved_code(request: RunRequest, folder: SweepFolder, task: str) -> RunRequest:
    """Return the request with the sweep's saved code in place of today's, if it has any.

    The engine stays today's, since the driver and the trials must understand each other.
    """
    if not (copy := folder.saved_code()):
        return request
    saved, today = code.read(copy), request.sources
    sources = {name: text for name, text in saved.items() if not name.startswith("engine/")}
    sources |= {name: text for name, text in today.items() if name.startswith("engine/")}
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
