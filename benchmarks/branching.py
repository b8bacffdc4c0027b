"""Three lengths of the language model: by branching from one wsd run, and as cosine runs."""

import os
from pathlib import Path

from scratch import harness, in_project, timed

PLAYS = Path(os.environ["REAL_DATA"], "tinyshakespeare.txt").absolute()
RECIPE = ["train.py", "-c", "recipes/language_model.yaml", f"data.path={PLAYS}"]
LENGTHS = (8, 6, 4)  # in epochs of 250 steps; each decays over its last
WSD = ["schedule={name: wsd, decay_epochs: 1}", "train.keep_state_every_epochs=1"]

with in_project():
    totals = {"wsd": 0.0, "cosine": 0.0}
    for epochs in LENGTHS:
        branch = ["train.py", "--branch", f"wsd-{LENGTHS[0]}/state-{epochs - 1}.pt"]
        commands = {"wsd": [*RECIPE, *WSD] if epochs == LENGTHS[0] else branch, "cosine": RECIPE}
        for name, command in commands.items():
            folder = Path(f"{name}-{epochs}")
            totals[name] += (
                seconds := timed(*command, f"train.epochs={epochs}", "--run-dir", folder)
            )
            loss = harness.record(folder)["metrics"]["val/loss"]
            print(
                f"{name}, {250 * epochs} steps: val/loss {loss:.3f} in {seconds:.0f} s", flush=True
            )
    print(*(f"{name}: {seconds:.0f} s in all" for name, seconds in totals.items()), sep="\n")
