import functools
from pathlib import Path

import pytest
import torch

from engine.training.data.batch import Batch
from engine.training.devices.memory import is_oom
from harness import (
    assert_refused_before_training,
    assert_same_run,
    like,
    on_two_ranks,
    record,
    weights,
)

RUN = Path("run")
PLAIN = "model={batch_norm: false, dropout: 0}"


@pytest.mark.parametrize(
    ("fault", "size"), [({"TOY_SAMPLES_THAT_FIT": 3}, 2), ({"TOY_OOM_IN": "training pass 8"}, 4)]
)
def test_a_run_that_runs_out_of_memory_matches_one_that_does_not(cli, fault, size):
    cli.train("toy", "roomy", PLAIN)
    done = cli.train("toy", RUN, PLAIN, **fault)
    torch.testing.assert_close(weights(RUN), weights(Path("roomy")))
    assert record(RUN)["metrics"] == pytest.approx(record(Path("roomy"))["metrics"], rel=1e-5)
    assert "the effective batch is the same" in done.err and "BatchNorm" not in done.err
    assert record(RUN)["resolved"]["micro_batch"] == size


def test_the_size_survives_a_resume(cli):
    keys = ["model.batch_norm=false", "schedule.final_factor=0.1"]
    cli.train("toy", "whole", *keys, TOY_OOM_IN="training pass 3")
    faults = {"TOY_OOM_IN": "training pass 3", "TOY_SIGNAL": "SIGTERM in training pass 20"}
    cli.train("toy", RUN, *keys, **faults, status=143)
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, Path("whole"))
    assert record(RUN)["exact"] is True
    done = cli.run("train.py", "--resume", RUN, "train.epochs=5", "hardware.micro_batch=8")
    assert "not exact" in done.err and record(RUN)["resolved"]["micro_batch"] == 8


def test_batch_norm_is_cut_only_on_request_and_an_abandoned_pass_leaves_no_trace(cli):
    cli.train("toy", "told", "hardware.micro_batch=4")
    done = cli.train("toy", RUN, TOY_SAMPLES_THAT_FIT=4, status=1)
    assert "BatchNorm" in done.err and "splittable" in done.err
    assert "MiB ours" in done.err and "other processes'" in done.err and "Traceback" not in done.err
    assert record(RUN)["status"] == "oom"
    cli.run("train.py", "--resume", RUN, "hardware.micro_batch=4", TOY_SAMPLES_THAT_FIT=4)
    torch.testing.assert_close(weights(RUN), weights(Path("told")), rtol=0, atol=0)


def test_when_nothing_fits_the_status_is_oom(cli):
    done = cli.train("toy", RUN, PLAIN, TOY_SAMPLES_THAT_FIT=-1, status=1)
    assert "with 1 sample(s)" in done.err and record(RUN)["status"] == "oom"


UNDECLARED = """
    splittable = None

    def forward(self, model, inputs):
        if len(inputs) > int(os.environ.get("TRAINING" if model.training else "EVALUATION", 99)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(inputs)
"""


@pytest.mark.parametrize("phase", ["TRAINING", "EVALUATION"])
def test_a_task_that_says_nothing_is_cut_only_as_far_as_the_config_says(own, phase):
    train = own(like("Plain", UNDECLARED))
    for keys in ([], ["hardware.micro_batch=6"]):
        done = train(*keys, status=1, **{phase: 3})
        assert "splittable = True" in done.err and "hardware.micro_batch=" in done.err
    assert train("hardware.micro_batch=3", **{phase: 3}).result["metrics"]["val/loss"] > 0


def test_a_frozen_norm_layer_does_not_keep_a_batch_whole(cli):
    keys = ["optim.groups={norm: {match: '1', frozen: true}}", "model.dropout=0"]
    cli.train("toy", "roomy", *keys)
    cli.train("toy", RUN, *keys, TOY_SAMPLES_THAT_FIT=5)
    torch.testing.assert_close(weights(RUN), weights(Path("roomy")))
    assert record(RUN)["resolved"]["micro_batch"] == 4


def test_ranks_of_another_launcher_go_on_with_half_when_it_starts_them_again(cli):
    cli.train("toy", "roomy", PLAIN)
    command = ["train.py", "-c", cli.config("toy"), "--run-dir", RUN, PLAIN]
    start = functools.partial(cli.start, *command, TOY_FAULTY_RANK=1, TOY_OOM_IN="training pass 14")
    on_two_ranks(start, status=1)
    assert "Continuing after step 5" in on_two_ranks(functools.partial(cli.start, *command)).err
    assert record(RUN)["resolved"]["micro_batch"] == 2
    torch.testing.assert_close(weights(RUN), weights(Path("roomy")))


def test_a_real_failed_allocation_is_recognised():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_oom(caught.value) and not is_oom(RuntimeError("shapes do not match"))


def test_nested_batches_are_cut_between_samples_or_not_at_all():
    inputs = {"x": torch.arange(5), "names": list("abcde"), "pair": (torch.ones(5, 2), None)}
    first, second = Batch(inputs, torch.arange(5), 5).split(3)
    assert (first.size, second.inputs["names"], second.targets.tolist()) == (
        2,
        ["c", "d", "e"],
        [2, 3, 4],
    )
    assert len(Batch({"edges": torch.ones(2, 9)}, torch.arange(5), 5).split(3)) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_differs_a_little_and_saves_float32(cli, reference, precision):
    loss = cli.train("toy", RUN, f"hardware.precision={precision}").result["metrics"]["val/loss"]
    full = record(reference)["metrics"]["val/loss"]
    assert loss != full and loss == pytest.approx(full, abs=0.1)
    assert weights(RUN)["0.weight"].dtype == torch.float32


def test_a_compiled_model_saves_bare_weights(cli):
    small = ["train.epochs=1", "data.samples=320", "train.deterministic=true"]
    cli.train("starter", "eager", *small)
    cli.train(
        "starter",
        RUN,
        *small,
        "hardware.compile=true",
        TORCHINDUCTOR_CACHE_DIR=Path("cache").absolute(),
    )
    assert any(Path("cache").iterdir())
    torch.testing.assert_close(weights(RUN), weights(Path("eager")))


OUT_OF_MEMORY = """
    def forward(self, model, inputs):
        if torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(model, inputs)
"""


def test_a_batch_that_is_not_splittable_ends_the_run_when_memory_runs_out(own):
    done = own(like("Contrastive", OUT_OF_MEMORY))(status=1)
    assert "with 8 sample(s)" in done.err and "splittable = False" in done.err
    assert record(RUN)["status"] == "oom"


def test_a_micro_batch_is_refused_where_batches_are_not_splittable(own):
    done = own(like("Contrastive"))("hardware.micro_batch=4", status=2)
    assert_refused_before_training(done, "splittable = False")


def test_ranks_evaluate_whole_batches_of_a_task_that_says_nothing(cli, own):
    own(like("Contrastive", "splittable = None"))
    done = on_two_ranks(
        functools.partial(cli.start, "train.py", "-c", cli.config("own"), "--run-dir", RUN)
    )
    alone = cli.run("evaluate.py", RUN, "--split=val").result["val/loss"]
    assert done.result["metrics"]["val/loss"] == pytest.approx(alone, rel=1e-6)


def test_ranks_warn_of_a_loss_that_is_not_splittable_and_evaluate_whole_batches(cli, own):
    done = own(like("Contrastive"))("hardware.devices=2")
    assert "each rank computes its loss on 4 of a batch's 8 samples" in done.err
    alone = cli.run("evaluate.py", RUN, "--split=val").result["val/loss"]
    assert done.result["metrics"]["val/loss"] == pytest.approx(alone, rel=1e-6)


def test_a_batch_without_rows_says_so_when_it_should_be_cut(own):
    shared = """
    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return (x, torch.ones(99)), y

    def build_model(self):
        return nn.Sequential(zoo.Layer(lambda _, inputs: inputs[0]), zoo.mlp())
    """
    done = own(like("Plain", shared + OUT_OF_MEMORY))("hardware.micro_batch=4", status=1)
    assert "hardware.micro_batch has no effect" in done.err
    assert "Lower loader.batch_size: this batch cannot be cut" in done.err


def test_frozen_batch_norm_does_not_keep_a_batch_from_being_cut(own):
    frozen = """
        def build_model(self):
            from torchvision.ops import FrozenBatchNorm2d
            norm = FrozenBatchNorm2d(6)
            return zoo.mlp(nn.Unflatten(1, (6, 1, 1)), norm, nn.Flatten())
        def forward(self, model, inputs):
            if model.training and len(inputs) > 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return model(inputs)
    """
    assert "so now 1 at a time" in own(like("Plain", frozen))().err
