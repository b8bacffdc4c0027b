from pathlib import Path

import torch

from harness import (
    assert_refused_before_training,
    like,
    record,
)

ODD = "task=odd"  # tests/fixture_tasks/odd.py
RUN = Path("run")


def test_the_summary_leaves_the_model_and_the_rng_alone():
    from engine.training.checks import summarize_model

    class Noisy(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.rand(1))

    class Task:
        def forward(self, model, inputs):
            return model(inputs)

    model = Noisy(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2).eval())
    state = torch.get_rng_state()
    assert "[2, 2]" in summarize_model(Task(), model, torch.ones(2, 3))
    assert torch.equal(state, torch.get_rng_state())
    assert (model.training, model[1].training) == (True, False)
    assert "Total params: 12" in summarize_model(Task(), model, "untraceable")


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
