"""`train.init_from`, on files that other code saved."""

import argparse
import collections
import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from engine import InputError
from engine.training.checkpoints.init_from import init_from
from harness import record, weights

RUN = Path("run")
FILE = Path("weights")


def new_model():
    return nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))


def under(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        lambda state: save_file(state, FILE),
        lambda state: save_file(under("model.", state), FILE),
        lambda state: torch.save({"state_dict": under("net.", state), "epoch": 3}, FILE),
        lambda state: torch.save(under("module.a._orig_mod.b.", state), FILE),
        lambda state: torch.save(under("net.", state) | {"loss.weight": torch.ones(2)}, FILE),
        lambda state: torch.save({"model": state, "args": argparse.Namespace(out=FILE)}, FILE),
        lambda state: torch.save({"net": state, "best": np.float64(1), "seen": np.ones(2)}, FILE),
        lambda state: torch.save(state, FILE, _use_new_zipfile_serialization=False),
    ],
    ids=["safetensors", "with prefix", "Lightning", "nested", "and a loss", "args", "NumPy", "old"],
)
def test_all_weights_arrive(save):
    source, model = new_model(), new_model()
    save(dict(source.state_dict()))
    init_from(model, FILE)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_prefix_is_removed_though_one_bare_name_fits_too():
    source, model = new_model(), new_model()
    torch.save(under("net.", source.state_dict()) | {"0.bias": torch.zeros(3)}, FILE)
    init_from(model, FILE)
    torch.testing.assert_close(model[2].state_dict(), source[2].state_dict(), rtol=0, atol=0)


def cut_short(save):
    save(dict(new_model().state_dict()), FILE)
    FILE.write_bytes(FILE.read_bytes()[:-20])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda s: torch.save(under("teacher.", s) | under("student.", s), FILE), "several models"),
        (lambda s: torch.save({"model": s, "log": collections.deque()}, FILE), "collections.deque"),
        (lambda s: torch.save(new_model(), FILE), "Python object .torch.nn.modules.container"),
        (lambda s: torch.jit.trace(new_model(), torch.ones(2)).save(FILE), "TorchScript"),
        (
            lambda s: torch.save({"generator": s, "epoch": 1}, FILE),
            "holds generator, epoch",
        ),
        (lambda s: cut_short(torch.save), "cut short"),
        (lambda s: cut_short(save_file), "cut short"),
        (lambda s: FILE.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda s: FILE.write_text("<html>Not found</html>"), "is not a file that torch.save"),
    ],
)
def test_a_refusal_names_its_cause(save, cause):
    save(dict(new_model().state_dict()))
    with pytest.raises(InputError, match=cause):
        init_from(new_model(), FILE)


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
def test_init_from_takes_wrapped_weights_and_reports_the_rest(cli, reference, prefix):
    foreign = {prefix + key: value for key, value in weights(reference).items() if key != "0.bias"}
    torch.save(
        {"state_dict": foreign | {"extra": torch.ones(1), prefix + "4.bias": torch.ones(9)}}, "w.pt"
    )
    done = cli.train("toy", RUN, "train={init_from: w.pt, epochs: 1}", "optim.lr=1e-20", "seed=1")
    assert torch.equal(weights(RUN)["0.weight"], weights(reference)["0.weight"])
    for line in ("not in the file: 0.bias", "not in the model: extra", "of another shape: 4.bias"):
        assert line in done.err


def test_init_from_keeps_a_real_submodule_called_module():
    from engine.training.checkpoints.init_from import init_from

    source, target = (torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)}) for _ in range(2))
    torch.save({f"module.{key}": value for key, value in source.state_dict().items()}, "w.pt")
    init_from(target, Path("w.pt"))
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_most_weights_must_be_found_but_a_large_new_head_is_fine():
    source = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 9), nn.Linear(9, 2))
    torch.save(source.state_dict(), FILE)
    init_from(model := nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 9), nn.Linear(9, 1000)), FILE)
    assert torch.equal(model[1].weight, source[1].weight)
    with pytest.raises(InputError, match="has only 18% of the model's weights"):  # 9 of 49
        init_from(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 10), nn.Linear(10, 2)), FILE)


def test_a_sweep_stops_if_the_first_weights_change(cli, reference):
    shutil.copy(reference / "last.pt", FILE)
    digest = hashlib.sha256(FILE.read_bytes()).hexdigest()
    cli.sweep("toy", "sweep", f"train.init_from={FILE}", "seed=1,2", "sweep.trials=1")
    assert record(Path("sweep/trials/0"))["resolved"]["init_from_sha256"] == digest
    torch.save({name: value * 2 for name, value in weights(reference).items()}, FILE)
    more = ["sweep.py", "--resume", "sweep", "sweep.trials=2"]
    assert "train.init_from" in cli.run(*more, status=2).err
    shutil.copy(reference / "last.pt", FILE)
    cli.run(*more)
    assert record(Path("sweep/trials/1"))["resolved"]["init_from_sha256"] == digest
