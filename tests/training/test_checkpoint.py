import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from engine.task.nested import leaves
from harness import (
    assert_refused_before_training,
    weights,
)

RUN = Path("run")


def test_checkpoints_open_without_the_project(reference):
    code = "import sys, torch; print(*(torch.load(p)['format_version'] for p in sys.argv[1:]))"
    command = [sys.executable, "-I", "-c", code, reference / "last.pt", reference / "best.pt"]
    assert subprocess.check_output(command, text=True).split() == ["1", "1"]
    assert next(iter(weights(reference))) == "0.weight"
    tensors = [x for x in leaves(torch.load(reference / "last.pt")) if torch.is_tensor(x)]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


SOURCE = """
    import collections

    class Source(BatchSource):
        def __len__(self): return 3
        def example(self): return torch.zeros(2, 4)
        def start(self, model):
            self.seen, self.rng = np.zeros(4, np.float32), np.random.RandomState(0)
        def next_batch(self, number):
            self.seen = self.seen + self.rng.rand(4).astype(np.float32)
            return torch.from_numpy(self.seen)[None], torch.zeros(1).long()
        def state_dict(self): return {{"seen": self.seen, "rng": self.rng.get_state(), {more}}}
        def load_state_dict(self, state):
            assert type(state["total"]) is np.uint64
            self.seen = state["seen"]
            self.rng.set_state(state["rng"])

    class Own(zoo.Plain, SupervisedTask):
        def load_data(self): return {{"train": Source()}}
        def score(self, model, split): return {{f"{{split}}/loss": 1.0}}
"""


def test_numpy_in_a_sources_state_resumes_exactly(own):
    train = own(SOURCE.format(more="'total': np.uint64(2**63)"))
    train("train.epochs=1")
    train()
    resumed = weights(RUN)  # by plain torch.load
    shutil.rmtree(RUN)
    train()
    torch.testing.assert_close(resumed, weights(RUN), rtol=0, atol=0)


def test_numpy_that_the_release_pickled_in_a_sources_state_opens(own):
    train = own(SOURCE.format(more="'total': np.uint64(1)"))
    train("train.epochs=1")
    state = {"seen": np.ones(4, "f4"), "rng": np.random.get_state(), "total": np.uint64(1)}
    torch.save(torch.load(RUN / "last.pt") | {"source": state}, RUN / "last.pt")
    assert "Continuing after step 3" in train().err


def test_state_that_no_checkpoint_can_hold_is_named_before_training(own):
    done = own(SOURCE.format(more="'replay': [collections.deque()]"))(status=2)
    assert_refused_before_training(done, "state_dict()['replay'][0] holds a deque")


def test_a_model_that_insists_on_its_version_loads_again():
    from torchvision.models import mnasnet0_5

    from engine.training.checkpoints import checkpoint
    from engine.training.checkpoints.init_from import init_from

    source, loaded, started = mnasnet0_5(), mnasnet0_5(), mnasnet0_5()
    checkpoint.save(Path("best.pt"), {"model": source.state_dict()})
    loaded.load_state_dict(checkpoint.load(Path("best.pt"))["model"])
    init_from(started, Path())
    torch.testing.assert_close(
        [loaded.state_dict(), started.state_dict()], [source.state_dict()] * 2
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("odd", [0, 60000, -torch.inf, torch.nan])
def test_the_check_of_the_weights_agrees_with_isfinite(dtype, odd):
    from engine.training.devices.shards import is_finite

    values = torch.full((7, 1001), 60000, dtype=dtype)
    values[3, 500] = odd
    assert is_finite(values) == values.isfinite().all() and is_finite(values[:0])
