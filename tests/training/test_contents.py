"""Recognising all of a data set, and not only the samples that are read."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from engine.training.data import contents
from engine.training.data.fingerprint import differing, has_other_times

SIZE = 50_000
FORMS = {
    "list": lambda labels: SimpleNamespace(labels=labels.tolist()),
    "pairs": lambda labels: [("text", label) for label in labels.tolist()],
    "records": lambda labels: SimpleNamespace(rows=[{"label": str(x)} for x in labels]),
    "array": lambda labels: SimpleNamespace(parts={"y": labels}),
    "floats": lambda labels: TensorDataset(torch.from_numpy(labels).float()),
    "table": lambda labels: SimpleNamespace(table=pd.DataFrame({"label": labels})),
    "objects": lambda labels: [SimpleNamespace(label=x) for x in labels.tolist()],
    "images": lambda labels: [Image.new("L", (1, 1), x) for x in labels.tolist()],
    "arrow": lambda labels: SimpleNamespace(table=pyarrow.table({"label": labels})),
    "beside large features": lambda labels: TensorDataset(
        torch.from_numpy(np.stack([labels, np.full(SIZE, 1e7)], 1))
    ),
    "wrapped": lambda labels: Subset(ConcatDataset([labels.tolist()]), range(SIZE)),
}


def sums(dataset):
    return contents.parts_of({"train": dataset})


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_changed_label_or_two_swapped_ones_show(form):
    labels = np.arange(SIZE) % 10
    changed, swapped = labels.copy(), labels.copy()
    changed[12_345] = 0
    swapped[[12_345, 12_346]] = labels[[12_346, 12_345]]
    first, same, *others = (sums(form(each)) for each in (labels, labels.copy(), changed, swapped))
    assert not differing(same, first) and all(differing(other, first) for other in others)


def test_floats_that_another_machine_rounds_otherwise_are_the_same():
    values = torch.randn(SIZE, 8, generator=torch.Generator().manual_seed(0))
    rounded = values.nextafter(torch.randn(SIZE, 8, generator=torch.Generator().manual_seed(1)))
    assert not differing(sums(TensorDataset(rounded)), sums(TensorDataset(values)))


NAMINGS = {
    "paths": lambda folder, ids: [Path(folder, f"{id}.png") for id in ids],
    "names": lambda folder, ids: [f"{id}.png" for id in ids],
    "keys": lambda folder, ids: {f"{folder}/{id}.png": 0 for id in ids},
    "ids": lambda folder, ids: [str(id) for id in ids],
}


def files_in(folder, naming):
    return sums(SimpleNamespace(root=folder, samples=naming(folder, range(40))))


@pytest.fixture
def folder():
    Path("old").mkdir()
    for number in range(40):
        Path(f"old/{number}.png").write_text(f"{number:02}")
        os.utime(f"old/{number}.png", (1000, 1000))
    return "old"


@pytest.mark.parametrize("naming", NAMINGS.values(), ids=NAMINGS)
@pytest.mark.parametrize("limit", [40, 39], ids=["read", "by size and time"])
def test_a_replaced_file_shows_and_a_copy_is_accepted(folder, naming, limit, monkeypatch):
    monkeypatch.setattr(contents, "MAX_FILES", limit)
    first = files_in(folder, naming)
    Path(folder, "3.npy").touch()  # A cache beside them is no change.
    copy = files_in(shutil.copytree(folder, "new", copy_function=shutil.copy), naming)
    assert not differing(copy, first) and has_other_times(copy, first) == (limit == 39)
    Path(folder, "27.png").write_text("72")
    assert differing(files_in(folder, naming), first)


READS_A_CONFIG = """
    from pathlib import Path

    class Own(zoo.Plain, SupervisedTask):
        def loss(self, outputs, targets):
            weight = float((Path(__file__).parents[1] / "configs/weight.dat").read_text())
            return weight * super().loss(outputs, targets)
"""


def test_an_edit_to_a_file_in_configs_makes_a_resume_inexact_and_stops_a_sweep(cli, own):
    (cli.project / "configs/weight.dat").write_text("1")
    train = own(READS_A_CONFIG)
    train()
    cli.sweep("own", "sweep", "seed=0,1", "sweep.trials=1")
    (cli.project / "configs/weight.dat").write_text("2")
    assert "not exact: the code has changed in configs/weight.dat" in train("train.epochs=3").err
    stopped = cli.run("sweep.py", "--resume", "sweep", "sweep.trials=2", status=2)
    assert "configs/weight.dat" in stopped.err
