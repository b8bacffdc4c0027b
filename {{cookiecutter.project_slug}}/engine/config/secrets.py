"""Masking tokens and passwords. A value is a secret if its key says so, wherever it then shows."""

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

MASK = "***"
SHORTEST = 6  # A shorter value would match other text too, so it is masked only beside its key.

_SECRET = r"secrets?|passw(or)?d|passphrase|credentials?|authorization"
_SECRET += r"|token|(api|access|secret|private|auth|license|wandb|openai)_?key"
_VOCABULARY = r"(pad|eos|bos|unk|sep|cls|mask|start|end|stop|eot|special|image|class|per)_token"
_PAIR = re.compile(r"""([\w.-]+)["']?\s*[=:]\s*["']?(?=([^\s"',]+))""")  # A value may nest.
_URL_PASSWORD = re.compile(r"://[^/\s:@]+:([^/\s@]+)@")

_known: set[str] = set()  # the secrets of the configs that this process has read


@functools.cache
def is_secret(key: str) -> bool:
    """Tell `hf_token` and `--api-key` from `max_tokens` and `pad_token`."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    is_named = re.search(rf"(^|_)({_SECRET})$", words)
    return bool(is_named and not re.search(rf"(^|_){_VOCABULARY}$", words))


def found_in(data: Any, key: str = "") -> Iterator[str]:
    """Yield the secrets in a config's values, also in commands such as `--token abc`."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield from found_in(value, str(name))
    elif isinstance(data, list | tuple):
        for before, item in pairwise([None, *data]):
            is_flag = isinstance(before, str) and before.startswith("-") and "=" not in before
            yield from found_in(item, str(before) if is_flag else key)
    elif isinstance(data, str) and is_secret(key):
        yield from [] if _is_count(key, data) else [data]
    elif isinstance(data, str):
        for name, text in _PAIR.findall(data):
            if is_secret(name):
                yield from found_in(text, name)
        yield from _URL_PASSWORD.findall(data)
        if " -" in data:
            yield from found_in(data.split())
    elif type(data) is int and is_secret(key) and len(str(data)) >= SHORTEST:
        yield from found_in(str(data), key)


def _is_count(key: str, text: str) -> bool:
    """Tell `n_token: 100000` from a token, which unlike a password is never a mere number."""
    return text.isdigit() and key.lower().endswith("token")


def remember(data: Any) -> None:
    """Have `masked` and `masked_text` hide this config's secrets from now on."""
    _known.update(value for value in found_in(data) if len(value) >= SHORTEST)


def forget() -> None:
    """Mask nothing from now on. That is for data, in which a secret's text may be a true value."""
    _known.clear()


def masked_text(text: str) -> str:
    """Return a text without the remembered secrets."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def masked_bytes(data: bytes) -> bytes:
    """Do the same for output that need not be valid text."""
    if not _known:
        return data
    return masked_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def masked(data: Any) -> Any:
    """Return a config's values without their secrets."""
    remember(data)
    return _masked(data, "")


def _masked(data: Any, key: str) -> Any:
    if isinstance(data, dict):
        return {name: _masked(value, str(name)) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_masked(item, key) for item in data]
    if is_secret(key) and any(found_in(data, key)):
        return MASK
    return masked_text(data) if isinstance(data, str) else data
