"""Looking back and ahead within each group. No feature reads a row later than its own."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tasks._files.table import Table

# {"column": name}, with "categories" for text, "calendar" for a part of a date, or "past" and
# "rows" for what a forecast takes from the target.
Feature = dict[str, Any]
Floats = NDArray[np.float64]


def past_features(
    target: str, classes: list[str], lags: Iterable[int], windows: Iterable[int]
) -> list[Feature]:
    """List the last known value, the lags and the windows. Numbers are relative to the first."""
    kind = {"categories": classes} if classes else {}
    features: list[Feature] = [{"column": target, "past": "last", **kind}]
    features += [{"column": target, "past": "lag", "rows": n, **kind} for n in sorted({*lags})]
    for rows in sorted({*windows}):
        features += [{"column": target, "past": what, "rows": rows} for what in ("mean", "std")]
    return features


class History:
    """Holds the target's values. All arrays are in the file's order, which may be any."""

    def __init__(self, values: Floats, groups: NDArray[Any], times: NDArray[Any], horizon: int):
        self._order = np.lexsort((times, groups))
        self._groups = groups[self._order]
        self.values = values
        # Without a horizon a row's own target is what is asked for, so it is not yet known.
        self._known = values if horizon else self.shifted(values, 1)
        self.last = self._unsorted(self._by_group(self._known).ffill())
        """The last known value of the target."""

    def shifted(self, values: NDArray[Any], rows: int) -> Floats:
        """Return for each row the value so many rows earlier in its group, or NaN."""
        return self._unsorted(self._by_group(values).shift(rows))

    def feature(self, feature: Feature, is_class: bool) -> Floats:
        if feature["past"] == "last":
            return self.last
        if feature["past"] == "lag":
            found = self.shifted(self.values, feature["rows"])
        else:
            window = self._by_group(self._known).rolling(feature["rows"], min_periods=1)
            found = self._unsorted(getattr(window, feature["past"])())
        return found if is_class or feature["past"] == "std" else found - self.last

    def _by_group(self, values: NDArray[Any]) -> Any:
        return pd.Series(values[self._order], dtype=np.float64).groupby(self._groups)

    def _unsorted(self, series: Any) -> Floats:
        values = np.empty(len(series))
        values[self._order] = series.to_numpy()
        return values


def first_repeat(groups: NDArray[Any], times: NDArray[Any]) -> int | None:
    """Find a row whose group has an earlier row of the same time."""
    repeats = pd.DataFrame({"group": groups, "time": times}).duplicated().to_numpy()
    return int(repeats.argmax()) if repeats.any() else None


def require_single_times(
    table: Table, time: str, groups: NDArray[Any], times: NDArray[Any]
) -> None:
    if (row := first_repeat(groups, times)) is not None:
        raise table.error(
            row,
            time,
            "is the time of an earlier row too, and a forecast needs one row for each time. If "
            "the file holds several series, set data.group to the column that names them",
        )
