"""Fetching a public data set's missing files. Those that are there are never touched."""

import contextlib
import glob
import http.client
import logging
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine import InputError

log = logging.getLogger(__name__)


@contextlib.contextmanager
def fetching(folder: Path, missing: Sequence[str], advice: str) -> Iterator[Path]:
    """A scratch folder to fill. Each file takes its place in `folder` only when all are whole."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        for left in folder.parent.glob(f".{glob.escape(folder.name)}.*.partial"):  # by a kill
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
            yield Path(scratch)
            for name in missing:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).rename(folder / name)
    except (OSError, KeyError, http.client.HTTPException, zipfile.BadZipFile) as error:
        raise InputError(
            f"{folder} lacks these files, and they cannot be downloaded ({error}):\n  "
            + "\n  ".join(missing)
            + f"\n{advice} If they are elsewhere already, set data.path."
        ) from None


def download(url: str, path: Path) -> None:
    log.info(f"Downloading {url}")
    with urllib.request.urlopen(url, timeout=30) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
        if response.length:  # what the server promised and never sent
            raise OSError("the connection broke off")
