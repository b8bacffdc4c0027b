from pathlib import Path

import pytest

from harness import like

RUN = Path("run")


@pytest.mark.parametrize(
    ("case", "warns"),
    [
        ("BackboneLeftInEval", 1),
        ("AdapterInsideFrozenBackbone", 1),
        ("NormReleasedByTrain", 0),
        ("FrozenForGood", 0),
    ],
)
def test_a_submodule_that_learns_in_evaluation_mode_is_named(own, case, warns):
    assert own(like(case))().err.count("left 1 in evaluation mode") == warns


def test_an_adapter_that_was_left_merged_is_named(own):
    merged = "def build_model(self): return zoo.mlp(zoo.Adapter().eval())"
    assert "left 1 in evaluation mode" in own(like("Plain", merged))().err


@pytest.mark.parametrize("case", ["AdapterThatMerges", "AdapterThatArrivesMerged"])
def test_an_adapter_that_merges_scores_the_same_when_it_is_loaded(cli, own, case):
    metrics = own(like(case))("optim.lr=0.05").result["metrics"]
    loaded = cli.run("evaluate.py", RUN, "--split=val").result
    assert loaded["val/loss"] == pytest.approx(metrics["val/loss"], rel=1e-5)
