"""tabular.py's peer: RandomizedSearchCV on a sweep's points and folds. Prints the test RMSE.

python sklearn_search.py TABLE.csv RESULTS.csv ROUNDS
"""

import sys

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import RandomizedSearchCV

NAMES = {"lambda_l1": "reg_alpha", "lambda_l2": "reg_lambda", "bagging_fraction": "subsample"}
NAMES |= {"feature_fraction": "colsample_bytree"}

table = pd.read_csv(sys.argv[1], parse_dates=["date"])
days = (table.date - table.date[0]).dt.days.to_numpy()
for part in ("year", "month", "day", "day_of_week", "day_of_year"):
    table[part] = getattr(table.date.dt, part)
x, y, is_test = table.drop(columns=["date", "y"]), table.y, days >= 1020
folds = [
    (np.flatnonzero(days < first), np.flatnonzero((first <= days) & (days < first + 170)))
    for first in range(170, 1020, 170)
]
swept = pd.read_csv(sys.argv[2]).filter(like="model.").rename(columns=lambda name: name[6:])
points = [
    {k: [v] for k, v in row.items()} for row in swept.rename(columns=NAMES).to_dict("records")
]
model = LGBMRegressor(n_estimators=int(sys.argv[3]), subsample_freq=1, n_jobs=1, verbose=-1)
search = RandomizedSearchCV(
    model, points, n_iter=len(points), scoring="neg_mean_squared_error", cv=folds, n_jobs=-1
)
search.fit(x[~is_test], y[~is_test])
print(root_mean_squared_error(y[is_test], search.predict(x[is_test])))
