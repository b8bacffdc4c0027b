from pathlib import Path

import pytest
from torch import nn

from engine.training.model import inferring, start_training
from harness import like

RUN = Path("run")


@pytest.mark.parametrize("case", ["AdapterThatMerges", "AdapterThatArrivesMerged"])
def test_an_adapter_that_merges_scores_the_same_when_it_is_loaded(cli, own, case):
    metrics = own(like(case))("optim.lr=0.05").result["metrics"]
    loaded = cli.run("evaluate.py", RUN, "--split=val").result
    assert loaded["val/loss"] == pytest.approx(metrics["val/loss"], rel=1e-5)


def test_a_pretrained_backbone_trains_with_its_dropout_and_a_frozen_one_without():
    def build():
        parts = [nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval() for _ in range(2)]
        return nn.Sequential(parts[0], parts[1].requires_grad_(False))

    for keep_all in (False, True):
        start_training(model := build(), keep_all)
        with inferring(model):
            assert not model[0][1].training
        assert [part[1].training for part in model] == [not keep_all, False]
