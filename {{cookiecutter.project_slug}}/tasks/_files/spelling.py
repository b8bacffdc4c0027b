"""Which texts are the same to a reader, although their characters differ."""

import re
import unicodedata

LEVEL = "\x1f"  # This joins the levels of a header's name, and counts as a space.
# Unicode also equates these forms with the plain characters, but x² is not x2.
_DISTINCT = ("<super>", "<sub>", "<circle>", "<font>", "<fraction>")
_QUOTES = str.maketrans("‘’“”", "''\"\"")
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")


def folded(text: str) -> str:
    """Replace full-width forms, ligatures and unusual spaces with the ordinary characters."""
    if unicodedata.is_normalized("NFKC", text):
        return text
    alike = (c for c in set(text) if not unicodedata.decomposition(c).startswith(_DISTINCT))
    usual = {ord(character): unicodedata.normalize("NFKC", character) for character in alike}
    return unicodedata.normalize("NFC", text.translate(usual))


def appearance(text: str, rules: int = 2) -> str:
    """Return the same for texts that differ only in Unicode form, spaces or curly quotes."""
    text = folded(text).translate(_QUOTES) if rules > 1 else unicodedata.normalize("NFKC", text)
    return _INVISIBLE.sub("", text).strip()


def plain(name: str) -> str:
    """Return a column's name without what people vary: case, spacing and full-width forms."""
    return "_".join(folded(name).casefold().replace("_", " ").split())


def spellings(cell: str) -> set[str]:
    """Return the plain names that a header's cell answers to: all of its levels, or the last."""
    return {plain(cell), plain(cell.rpartition(LEVEL)[2])}
