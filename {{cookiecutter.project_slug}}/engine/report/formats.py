"""A comparison as text for a terminal, or as CSV, Markdown or LaTeX. Users' text stays text."""

import io
import re
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from engine.report import table
from engine.report.entries import Entry
from engine.storage import tables

TEX = {character: f"\\{character}" for character in "#$%&_{}"}
TEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
TEX |= {'"': r"\texttt{\char34}", "'": r"\textquotesingle{}"}
TEX |= {"[": "{[}", "(": "{(}", "*": "{*}"}  # at a row's start, these would be arguments
TEX |= {"-": "-{}", ",": ",{}"}  # two in a row would become a dash or a quotation mark


def printable(text: str) -> str:
    """Replace line breaks and the characters that a terminal would obey with their escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cells(entries: Sequence[Entry], columns: Sequence[str]) -> list[list[str]]:
    rows = [columns, *([table.text(entry, column) for column in columns] for entry in entries)]
    return [[cell if cell.isprintable() else printable(cell) for cell in row] for row in rows]


def _padded(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [[x + " " * (n - cell_len(x)) for x, n in zip(row, widths, strict=True)] for row in rows]


def plain(entries: Sequence[Entry], columns: Sequence[str]) -> str:
    return "".join("  ".join(row).rstrip() + "\n" for row in _padded(_cells(entries, columns)))


def csv(entries: Sequence[Entry], columns: Sequence[str]) -> str:
    """Write numbers in full, and each standard deviation in a column of its own."""

    def cell(entry: Entry, column: str) -> Any:
        found = table.value(entry, column)
        return found if table.is_number(found) and column != "age" else table.text(entry, column)

    rows = [
        {column: cell(entry, column) for column in columns}
        | {f"{name} std": spread for name, spread in entry.spreads.items()}
        for entry in entries
    ]
    averaged = {name for entry in entries for name in entry.spreads}
    names = [x for name in columns for x in ([name, f"{name} std"] if name in averaged else [name])]
    tables.write_csv(text := io.StringIO(), names, rows)
    return text.getvalue()


def markdown(entries: Sequence[Entry], columns: Sequence[str]) -> str:
    # An underscore inside a word, as in weight_decay, has no meaning there.
    special = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
    rows = [[special.sub(r"\\\g<0>", cell) for cell in row] for row in _cells(entries, columns)]
    head, rule, *body = _padded([rows[0], ["---"] * len(columns), *rows[1:]])
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, rule, *body])


def latex(entries: Sequence[Entry], columns: Sequence[str]) -> str:
    def is_numeric(entry: Entry, column: str) -> bool:
        return column != "age" and table.is_number(table.value(entry, column))

    def as_text(cell: str) -> str:
        return re.sub(r"([-,])\{\}(?!\1)", r"\1", cell.translate(str.maketrans(TEX)))

    def as_number(cell: str) -> str:
        cell = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", cell)
        return "$" + cell.replace("±", r"\pm").replace("inf", r"\infty") + "$"

    head, *body = _cells(entries, columns)
    rows = [list(map(as_text, head))]
    for entry, cells in zip(entries, body, strict=True):
        pairs = zip(columns, cells, strict=True)
        rows.append([as_number(x) if is_numeric(entry, name) else as_text(x) for name, x in pairs])
    sides = ("r" if any(is_numeric(entry, name) for entry in entries) else "l" for name in columns)
    first, *others = (" & ".join(row) + r" \\" for row in _padded(rows))
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{''.join(sides)}}}"]
    lines += [r"\toprule", first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
