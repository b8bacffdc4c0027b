"""The starter task after an import that starts the driver. It notes the cards that it sees."""

import importlib
import json

import torch

from tasks.starter import Starter

importlib.import_module("torch_geometric")  # not every project has it


class WithPyg(Starter):
    def fit(self, run):
        cards = range(0 if run.device == "cpu" else torch.cuda.device_count())
        uuids = [str(torch.cuda.get_device_properties(card).uuid) for card in cards]
        (run.dir / "seen.json").write_text(json.dumps(uuids))
        return super().fit(run)
