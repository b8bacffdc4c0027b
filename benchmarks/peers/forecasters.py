"""Two other forecasts with LightGBM: `forecasters.py plain|mlforecast TABLE HORIZON SEASON`.

The table has the columns id, time and y. The forecasts go to stdout as CSV.
"""

import sys
from typing import Any

import lightgbm as lgb
import numpy as np
import pandas as pd

PAIRS = 200_000


def plain(table: Any, horizon: int, season: int) -> Any:
    """One untuned model learns the log ratio to the naive forecast, under the L1 loss.

    Its features are the step, the newest values, and the same step of earlier seasons.
    """
    y, position = np.log(table.y.to_numpy()), table.groupby("id").cumcount().to_numpy()
    left = table.groupby("id").cumcount(ascending=False).to_numpy()

    def features(origins: Any, steps: Any) -> tuple[Any, Any]:
        same = steps - -(-steps // season) * season
        naive = y[origins + same] if season <= horizon else y[origins]
        offsets = [*(0 * steps - n for n in range(8)), *(same - n * season for n in range(7))]
        past = [np.where(position[origins] + n >= 0, y[origins + n], np.nan) for n in offsets]
        return np.column_stack([steps, *(values - naive for values in past)]), naive

    rng = np.random.default_rng(0)
    origins = rng.choice(np.flatnonzero((position >= season) & (left >= horizon)), PAIRS)
    x, naive = features(origins, steps := rng.integers(1, horizon + 1, PAIRS))
    model = lgb.LGBMRegressor(objective="l1", verbose=-1).fit(x, y[origins + steps] - naive)
    ends = np.flatnonzero(left == 0)
    x, naive = features(ends.repeat(horizon), np.tile(np.arange(1, horizon + 1), len(ends)))
    forecasts = np.exp(naive + np.asarray(model.predict(x)))
    return pd.DataFrame({"id": table.id.to_numpy()[ends.repeat(horizon)], "prediction": forecasts})


def mlforecast(table: Any, horizon: int, season: int) -> Any:
    """The model is recursive, on scaled differences, with lags and rolling means of them."""
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean
    from mlforecast.target_transforms import Differences, LocalStandardScaler

    is_daily = season <= horizon
    forecaster = MLForecast(
        {"prediction": lgb.LGBMRegressor(objective="l1", verbose=-1)},
        freq=1,
        lags=[season * n for n in range(1, 8)] if is_daily else [*range(1, 9), season],
        lag_transforms={season if is_daily else 1: [RollingMean(4), RollingMean(season)]},
        target_transforms=[Differences([season if is_daily else 1]), LocalStandardScaler()],
    )
    return forecaster.fit(table, "id", "time", "y", dropna=False).predict(horizon)


name, path, *numbers = sys.argv[1:]
method = {"plain": plain, "mlforecast": mlforecast}[name]
method(pd.read_csv(path), *map(int, numbers)).to_csv(sys.stdout, index=False)
