"""Saying in a sentence why a model cannot be exported."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from engine.config import project


class NotExportable(Exception):
    """Gives the reason why a model cannot be written in a format."""


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Silence the libraries' pages of output, and reduce a failure to its cause and its place."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except OSError:
        raise  # such as a full disk, which `files.writing` reports
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        frames = traceback.extract_tb(cause.__traceback__)
        own = [f for f in frames if _is_users(Path(f.filename))]
        place = f" at {own[-1].filename}:{own[-1].lineno}, `{own[-1].line}`" if own else ""
        text = " ".join(str(cause).strip().partition("\n")[0].split())[:400].rstrip(".")
        if isinstance(cause, GuardOnDataDependentSymNode):
            text = (
                "The code depends on a tensor's values there, and a file can hold only one path "
                "through it. Use torch.where or torch.cond"
            )
        else:
            text = f"{type(cause).__name__}: {text}"
        raise NotExportable(f"{what}{place}. {text}") from None
    finally:
        logging.disable(logging.NOTSET)


def _is_users(file: Path) -> bool:
    is_ours = file.is_relative_to(project.PROJECT / "engine")
    return (
        file.is_relative_to(project.PROJECT) and not is_ours and "site-packages" not in file.parts
    )
