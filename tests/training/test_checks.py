from pathlib import Path

import pytest
import torch

from conformance import zoo
from harness import (
    assert_refused_before_training,
    like,
    record,
)

ODD = "task=odd"  # tests/fixture_tasks/odd.py
RUN = Path("run")


def test_the_summary_leaves_the_modes_alone_and_never_fails():
    from engine.training.checks import summarize_model
    from engine.training.data.batch import Batch

    class Noisy(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.rand(1))

    class Task:
        def forward(self, model, inputs):
            return model(inputs)

    model = Noisy(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2).eval())
    assert "[2, 2]" in summarize_model(Task(), model, Batch.whole(torch.ones(2, 3)))
    assert (model.training, model[1].training) == (True, False)
    assert "Total params: 12" in summarize_model(Task(), model, Batch.whole("untraceable"))


PADDED = "def measure(self, outputs, targets): return {'right': outputs.argmax(2) == targets}"


def test_measured_values_of_varying_length_are_refused_before_training(own):
    done = own(like("MeanOverTokens", PADDED))("loader.eval_batch_size=2", status=2)
    assert_refused_before_training(done, "measure() gave right in different lengths")


def test_measured_values_may_be_padded_where_the_real_batches_agree(own):
    assert "val/right" in own(like("MeanOverTokens", PADDED))("loader.eval_batch_size=21").out


def test_a_metric_that_only_the_whole_split_shows_can_select(cli):
    cli.train("toy", RUN, ODD, "select={metric: val/share_1_of_21, mode: max}", "train.epochs=1")
    assert record(RUN)["metrics"]["val/share_1_of_21"] == 1


def test_a_task_that_is_not_splittable_is_checked_on_a_whole_batch(own):
    top_three = """
        def measure(self, outputs, targets):
            return {"third": (outputs @ outputs.T).topk(3).values[:, 2]}
    """
    assert "val/third" in own(like("Contrastive", top_three))().out


REGRESSION = """
    class Own(SupervisedTask):
        def load_data(self):
            return {{"train": [(x, x.sum().reshape({shape})) for x, _ in zoo.points("train")]}}
        def build_model(self): return nn.Linear(4, 1)
        def loss(self, outputs, targets): return {loss}
"""


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        ("nn.functional.mse_loss(outputs, targets)", []),
        ("(outputs - targets).abs().mean()", []),
        ("{'loss': nn.functional.huber_loss(outputs[:, 0], targets)}", [1]),
    ],
)
def test_a_loss_that_broadcasts_is_refused(own, loss, shape):
    assert "The loss broadcasts" in own(REGRESSION.format(loss=loss, shape=shape))(status=2).err


def test_a_part_of_the_outputs_that_broadcasts_is_refused(own):
    task = REGRESSION.format(loss="(outputs['mean'] - targets).square().mean()", shape=[])
    task += "        def forward(self, model, x): return {'mean': model(x), 'features': x}"
    assert "The loss broadcasts" in own(task)(status=2).err


@pytest.mark.parametrize("divisor", ["1", "targets.abs()"])
def test_a_loss_may_mend_the_shapes_itself(own, divisor):
    loss = f"(outputs.squeeze(1) - targets).square() / {divisor}"
    assert own(REGRESSION.format(loss=loss, shape=[]))().result["metrics"]["train/loss"] > 0


def test_a_squared_correlation_is_not_taken_for_a_broadcast(own):
    loss = "1 - torch.corrcoef(torch.stack([outputs.squeeze(1), targets]))[0, 1] ** 2"
    assert 0 < own(REGRESSION.format(loss=loss, shape=[]))().result["metrics"]["train/loss"] < 1


def test_a_model_without_parameters_can_be_scored_but_not_trained(cli, own):
    train = own(like("Plain", "def build_model(self): return nn.Identity()"))
    assert "no parameter to train" in train(status=2).err
    hits = [int(x.argmax()) == y for x, y in zoo.points("val")]
    metrics = cli.train("own", "built", "train.epochs=0").result["metrics"]
    assert metrics["val/accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert cli.run("evaluate.py", "built", "--split=val").result == metrics


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("part", ["nn.Linear(3, 3)", "[nn.PReLU()]"])
def test_weights_on_the_task_are_refused_unless_they_are_frozen(own, part, is_frozen):
    train = own(f"""
        class Own(zoo.Plain, SupervisedTask):
            def build_model(self):
                self.head = {part}
                self.layer().requires_grad_({not is_frozen})
                return super().build_model()
            def layer(self): return self.head[0] if isinstance(self.head, list) else self.head
            def loss(self, outputs, targets): return super().loss(self.layer()(outputs), targets)
    """)
    done = train(status=0 if is_frozen else 2)
    assert ("self.head has weights that would never learn" in done.err) != is_frozen
