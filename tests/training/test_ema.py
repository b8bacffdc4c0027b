"""`train.ema`, against its formula and the singular values."""

import pytest
import torch
from torch import nn

from engine.config.sections import Train
from engine.training.optim.ema import MovingAverage


def test_a_short_runs_average_has_forgotten_the_first_weights():
    model = nn.Linear(1, 1)
    ema, expected = MovingAverage(model, Train(ema=0.999)), 1.0
    for step in range(1, 101):
        nn.init.constant_(model.weight, step)
        ema.update(step)
        expected += (step - expected) * 9 / (10 + step)  # as in TensorFlow's average
    with ema.applied():
        assert model.weight.item() == pytest.approx(expected) and expected > 85
    assert model.weight.item() == 100


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("kind", [nn.Linear, nn.ConvTranspose1d])
def test_the_averaged_weights_have_a_spectral_norm_of_one(norm, kind):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(norm(kind(4, 6, 2))), torch.ones(4, 4)
    ema = MovingAverage(model, Train(ema=0.9))
    for step in range(1, 30):
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        model(inputs)
        ema.update(step)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with ema.applied():
        model.eval()(inputs)
        matrix = model[0].weight.movedim(int(kind is not nn.Linear), 0).flatten(1)
        assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_buffer_that_is_no_statistic_is_not_averaged():
    model = nn.BatchNorm1d(1)
    model.register_buffer("mask", torch.ones(1))
    ema = MovingAverage(model, Train(ema=0.5, ema_warmup=False))
    for step in (1, 2):
        model.mask.fill_(step % 2)
        model.running_mean.fill_(step)
        ema.update(step)
    with ema.applied():
        assert (model.mask.item(), model.running_mean.item()) == (0, 1.5)
