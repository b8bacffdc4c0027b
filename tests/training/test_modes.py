from pathlib import Path

import pytest

from harness import like

RUN = Path("run")


@pytest.mark.parametrize("case", ["AdapterThatMerges", "AdapterThatArrivesMerged"])
def test_an_adapter_that_merges_scores_the_same_when_it_is_loaded(cli, own, case):
    metrics = own(like(case))("optim.lr=0.05").result["metrics"]
    loaded = cli.run("evaluate.py", RUN, "--split=val").result
    assert loaded["val/loss"] == pytest.approx(metrics["val/loss"], rel=1e-5)
