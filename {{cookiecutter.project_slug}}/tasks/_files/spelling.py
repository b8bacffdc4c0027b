"""Which texts are the same to a reader, although their characters differ."""

import re
import unicodedata

# Unicode also equates these forms with the plain characters, but x² is not x2.
_DISTINCT = ("<super>", "<sub>", "<circle>", "<font>", "<fraction>")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")


def folded(text: str) -> str:
    """Replace full-width forms, ligatures and unusual spaces with the ordinary characters."""
    if unicodedata.is_normalized("NFKC", text):
        return text
    alike = (c for c in set(text) if not unicodedata.decomposition(c).startswith(_DISTINCT))
    usual = {ord(character): unicodedata.normalize("NFKC", character) for character in alike}
    return unicodedata.normalize("NFC", text.translate(usual))


def appearance(text: str, rules: int = 2) -> str:
    """Return the same for texts that differ only in Unicode form or in the kind of space."""
    text = folded(text) if rules > 1 else unicodedata.normalize("NFKC", text)
    return _INVISIBLE.sub("", text).strip()


def plain(name: str) -> str:
    """Return a column's name without what people vary: case, spacing and full-width forms."""
    return "_".join(folded(name).casefold().replace("_", " ").split())
