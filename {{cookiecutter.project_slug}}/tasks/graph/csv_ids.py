"""Finding the node that a cell names."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from tasks._files.table import appearance


class Ids:
    def __init__(self, names: list[str]) -> None:
        self.names = names
        self._exact = {name: number for number, name in enumerate(names)}
        self._alike = {whole(appearance(name)): number for name, number in self._exact.items()}

    def numbers(self, cells: Sequence[str]) -> NDArray[np.int32]:
        """Return each cell's position among the nodes, or -1."""
        found = np.array([self._exact.get(cell, -1) for cell in cells], np.int32)
        rest = [cells[at] for at in np.flatnonzero(found < 0).tolist()]
        alike = {cell: self._alike.get(whole(appearance(cell)), -1) for cell in set(rest)}
        found[found < 0] = [alike[cell] for cell in rest]
        return found


def whole(cell: str) -> str:
    """Return 3 for 3.0 and for numpy.savetxt's 3.000e+00, and any other text as it is."""
    if re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?[eE][-+]\d\d", cell):
        number = Decimal(cell)
        return str(int(number)) if number == int(number) else cell
    return re.sub(r"^(0|[1-9]\d*)[.,](0{1,2}|0{4,})$", r"\1", cell)  # 1.000 may be a thousand.


def is_count(cells: Sequence[str]) -> bool:
    """Tell whether the cells are 0, 1, 2 and so on, as pandas names unnamed columns."""
    return len(cells) > 1 and all(cell == str(number) for number, cell in enumerate(cells))
