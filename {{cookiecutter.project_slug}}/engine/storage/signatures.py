"""Telling the code that this user has saved from code in a folder that came from someone else.

Each saved copy is signed with a key that never leaves the user's home folder.
"""

import contextlib
import functools
import hashlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from engine.config.project import PROJECT
from engine.storage.sources import Sources


def sign(sources: Sources) -> bytes:
    """Return the signature of code that is saved from this project."""
    signature = hmac.new(_key(), os.fsencode(PROJECT), "sha256")
    for name, content in sorted(sources.items()):
        signature.update(hashlib.sha256(os.fsencode(name)).digest())
        signature.update(hashlib.sha256(content).digest())
    return signature.hexdigest().encode()


def matches(signature: bytes, sources: Sources) -> bool:
    """Tell whether `sign` has given this signature."""
    return hmac.compare_digest(signature, sign(sources))


def is_users(path: Path) -> bool:
    """Tell whether a file belongs to the user."""
    return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()


def _key() -> bytes:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return _key_in(state / "ml-template" / "signing-key")


@functools.cache
def _key_in(path: Path) -> bytes:
    """Read the key, or make it. Where that fails, a signature holds for this process only."""
    key = secrets.token_bytes(32)
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file:  # mode 600
                file.write(key)
                with contextlib.suppress(FileExistsError):  # Another run has been quicker.
                    os.link(file.name, path)
        return path.read_bytes()
    return key
