"""Under FSDP, every case ends with the weights of the plain loop, or is refused with the reason."""

from pathlib import Path

import pytest

from conformance import open_loop, test_open_loop, test_zoo, zoo
from harness import record


def concerns_the_weights(case):
    """The other cases differ in how their batches are made."""
    is_own = {"build_model", "loss_count", "keys", "train_step", "after_step"} & vars(case).keys()
    return case.same_on_ranks and (is_own or case is zoo.Plain or hasattr(case, "build_optimizer"))


CASES = {k: v for k, v in (zoo.CASES | open_loop.CASES).items() if concerns_the_weights(v)}
CASES |= {name: open_loop.CASES[name] for name in ("GradientPenaltyInForward", "Stream")}
REFUSED = {
    "MomentumEncoder": "changes its weight model.1.slow.weight in a forward pass",
    "SparseAdamAndAdam": "has sparse gradients",
    "MovingAverageOfComplexWeights": "has complex weights",
    "TwoOptimizersInTurn": "gradient penalty",
    "GradientPenaltyInForward": "gradient penalty",
}


@pytest.mark.parametrize("name", CASES)
def test_on_sharded_ranks(cli, name):
    Path("zoo.yaml").write_text(test_zoo.CONFIG)
    keys = ["hardware.strategy=fsdp", "train.keep_every_epochs=1", *CASES[name].keys]
    # Three ranks get 2, 3 and 3 samples of a batch.
    count = 2 + list(CASES).index(name) % 2
    done = cli.on_ranks(
        count,
        "train.py",
        "-c",
        "zoo.yaml",
        "--run-dir",
        "run",
        *keys,
        status=2 if name in REFUSED else 0,
        ZOO_CASE=name,
    )
    if name in REFUSED:
        assert REFUSED[name] in done.err
    else:
        assert record(Path("run"))["resolved"]["strategy"] == "fsdp"
        (test_zoo if name in zoo.CASES else test_open_loop).assert_plain(name, 2e-5)
