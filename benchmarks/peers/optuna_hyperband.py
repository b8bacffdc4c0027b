"""Optuna's TPE with Hyperband in one process, over a plain loop, on the search of halving.yaml.

It trains and validates for real, but reports the stored curves. So the same settings are good for
it as for our side, although its random draws are others. It ends when a good one has completed.
"""

import json
import sys
from pathlib import Path

import numpy as np
import optuna
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 27
search, target, choices = int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])
stored = json.loads(Path(__file__).parents[1].joinpath("halving_curves.json").read_text())
torch.set_num_threads(1)
table = torch.from_numpy(np.load("mnist.npy"))
train, val = (TensorDataset(x[:, :-1] / 255, x[:, -1].long()) for x in (table[:3500], table[3500:]))


def objective(trial: optuna.Trial) -> float:
    point = {key: trial.suggest_categorical(key, values) for key, values in choices.items()}
    curve = stored[" ".join(f"{key}={text}" for key, text in sorted(point.items()))]
    hidden, dropout = int(point["model.hidden"]), float(point["model.dropout"])
    model = nn.Sequential(
        *(nn.Linear(784, hidden), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(hidden, 10),
    )
    lr, decay = float(point["optim.lr"]), 2 * float(point["optim.l2"])
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=decay)
    loader = DataLoader(train, int(point["loader.batch_size"]), shuffle=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(val, 500))
        trial.set_user_attr("right", right)
        trial.report(curve[epoch - 1], epoch)
        if epoch < EPOCHS and trial.should_prune():
            raise optuna.TrialPruned
    if max(curve) >= target:
        trial.study.stop()
    return float(max(curve))


optuna.logging.set_verbosity(optuna.logging.ERROR)
study = optuna.create_study(
    study_name=f"search-{search}",  # Hyperband's brackets follow from it.
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=search),
    pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=EPOCHS, reduction_factor=3),
)
study.optimize(objective, n_trials=160, timeout=float(sys.argv[4]))
