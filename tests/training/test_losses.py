import shutil
from pathlib import Path

import pytest

from conformance.zoo import MeanOverTokens
from harness import history, like, weights

RUN = Path("run")


def test_ignored_targets_without_loss_count_get_one_warning(own):
    assert "-100" not in own(like("MeanOverTokens"))().err
    shutil.rmtree(RUN)
    assert own(like("MeanOverTokens", "loss_count = None"))().err.count("Define loss_count") == 1


def test_losses_with_loss_count_are_the_means_over_all_real_tokens(own):
    own(like("MeanOverTokens"))("optim.lr=1e-20", "train.epochs=1", "hardware.micro_batch=3")
    case, model = MeanOverTokens(), MeanOverTokens().build_model()
    model.load_state_dict(weights(RUN))
    for split in ("train", "val"):
        inputs, targets = case.collate(case.samples(split))
        expected = case.loss(model(inputs), targets).item()
        assert history(RUN)[-1][f"{split}/loss"] == pytest.approx(expected, rel=1e-5)
