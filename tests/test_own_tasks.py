"""What the engine says about, or refuses in, the models and batches that people bring."""

import csv
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from conformance.zoo import MeanOverTokens
from harness import history, record, table, weights

RUN = Path("run")
HEADER = """\
import os
import numpy as np
import torch
from torch import nn
from conformance import zoo
from engine import BatchSource, Config, Run, Select, SupervisedTask, Task
"""


@pytest.fixture
def own(cli):
    """Puts a task in a copy of the project, and returns a function that trains it."""
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    config = "task: own\nloader: {batch_size: 8, num_workers: 0}\ntrain: {epochs: 2}\n"
    (cli.project / "own.yaml").write_text(config + "hardware: {device: cpu, threads: 1}\n")

    def write(code):
        (cli.project / "tasks" / "own.py").write_text(HEADER + textwrap.dedent(code))
        return lambda *overrides, **options: cli.train("own", RUN, *overrides, **options)

    return write


def like(case, body=""):
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    return f"class Own(zoo.{case}, SupervisedTask):\n    config: Config\n{lines}"


def assert_refused_before_training(done, message):
    assert message in done.err and "Traceback" not in done.err and not RUN.exists()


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


@pytest.mark.parametrize("case", ["AdapterThatMerges", "AdapterThatArrivesMerged"])
def test_an_adapter_that_merges_scores_the_same_when_it_is_loaded(cli, own, case):
    metrics = own(like(case))("optim.lr=0.05").result["metrics"]
    loaded = cli.run("evaluate.py", RUN, "--split=val").result
    assert loaded["val/loss"] == pytest.approx(metrics["val/loss"], rel=1e-5)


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


def test_each_evaluation_batch_gets_its_own_noise_and_the_same_in_every_epoch(own):
    noise = """
        def measure(self, outputs, targets):
            return {"noise": torch.randn(len(targets))}

        def summarize(self, values):
            return {"distinct": len(values["noise"].unique()), "mean": values["noise"].mean()}
    """
    own(like("Plain", noise))("loader.eval_batch_size=1")
    first, second = history(RUN)
    assert first["val/distinct"] == 21 and first["val/mean"] == second["val/mean"]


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
    assert "Lower the batch size: this batch cannot be cut" in done.err


@pytest.mark.parametrize("body", ["def loss_count(self): ...", "splittable = ['mine']"])
def test_another_use_of_a_hooks_name_is_to_be_renamed(own, body):
    assert_refused_before_training(own(like("Plain", body))(status=2), "Rename your own")


def test_a_counter_that_is_called_loss_count_keeps_working(own):
    counting = """
        loss_count = 0

        def summarize(self, values):
            self.loss_count += 1
            return {"calls": self.loss_count}
    """
    own(like("Plain", counting))()
    assert [row["val/calls"] for row in history(RUN)] == [1, 2]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("{'image': x, 'label': y}", "a sample must be (inputs, target), not a dict"),
        ("(x, y, 1.0)", "not a tuple of 3"),
        ("x[:2]", "not a Tensor"),
        ("(zoo.Features(x, [], []), y)", "define collate()"),
        ("(x[: 1 + n % 2], y)", "define collate()"),
    ],
)
def test_samples_that_torch_cannot_collate_are_refused_in_a_sentence(own, sample, message):
    samples = f"""
        def samples(self, split):
            return [{sample} for n, (x, y) in enumerate(zoo.points(split))]
    """
    assert_refused_before_training(own(like("Plain", samples))(status=2), message)


def test_a_collate_that_gives_a_dict_of_two_is_refused(own):
    collate = "def collate(self, samples): return {'x': 0, 'y': 1}"
    done = own(like("Plain", collate))(status=2)
    assert_refused_before_training(done, "collate() must give (inputs, targets), not a dict")


PADDED = "def measure(self, outputs, targets): return {'right': outputs.argmax(2) == targets}"


def test_measured_values_of_varying_length_are_refused_before_training(own):
    done = own(like("MeanOverTokens", PADDED))("loader.eval_batch_size=2", status=2)
    assert_refused_before_training(done, "measure() gave right in different lengths")


def test_measured_values_may_be_padded_where_the_real_batches_agree(own):
    assert "val/right" in own(like("MeanOverTokens", PADDED))("loader.eval_batch_size=21").out


def test_a_failure_in_the_first_validation_keeps_the_first_epoch(own):
    failing = """
        def summarize(self, values):
            if len(values["accuracy"]) > 2 and "CRASH" in os.environ:
                os.abort()
            return super().summarize(values)
    """
    train = own(like("Plain", failing))
    train(CRASH=1, status=-6)
    assert "Continuing after step 5" in train().err
    resumed = weights(RUN), history(RUN)
    shutil.rmtree(RUN)
    train()
    torch.testing.assert_close(resumed, (weights(RUN), history(RUN)), rtol=0, atol=0)


def test_data_that_cannot_be_read_in_a_fork_trains_without_workers(own):
    unforkable = """
        def samples(self, split):
            pid = os.getpid()
            return zoo.Records(split, lambda r, n: r.points[n][0] * (1 / (pid == os.getpid())))
    """
    done = own(like("Plain", unforkable))("loader.num_workers=auto")
    assert "0 workers, since the data set cannot be read in a forked process" in done.err
    assert "Total params: 51" in (RUN / "summary.txt").read_text()


def test_a_resume_on_other_graphs_is_refused(own):
    shifted = """
        def samples(self, split):
            graphs = super().samples(split)
            for graph in graphs:
                graph.x += int(os.environ.get("SHIFT", 0))
            return graphs
    """
    train = own(like("GraphBatches", shifted))
    train()
    assert (
        "It differs in train inputs, val inputs" in train("train.epochs=3", SHIFT=3, status=2).err
    )
    train("train.epochs=3")


PREDICTING = """
    def read_inputs(self, inputs):
        return [(text, {sample}) for n, text in enumerate(inputs)]
"""


def test_outputs_that_hold_a_scalar_are_predicted_for_each_sample(cli, own):
    own(like("OutputsWithScalar", PREDICTING.format(sample="torch.full([4], n / 2)")))()
    for row in table(cli.run("predict.py", RUN, "a", "b", "c")):
        *logits, penalty = (float(row[f"output_{n}"]) for n in range(4))
        assert penalty == pytest.approx(np.mean(np.square(logits)), rel=1e-5)


def test_a_first_dimension_that_equals_the_batch_size_by_chance_is_not_cut(cli, own):
    by_class = """
    def forward(self, model, inputs):
        return model(inputs).T

    def loss(self, outputs, targets):
        return super().loss(outputs.T, targets)

    def measure(self, outputs, targets):
        return {}
    """
    own(like("Plain", by_class + PREDICTING.format(sample="torch.full([4], float(text))")))()
    together = table(cli.run("predict.py", RUN, "1", "2", "3"))
    assert together[1:2] == table(cli.run("predict.py", RUN, "2"))


def test_packed_sequences_are_predicted_as_they_are_alone(cli, own):
    own(like("PackedSequences", PREDICTING.format(sample="torch.ones(int(text), 1)")))()
    together, alone = (table(cli.run("predict.py", RUN, *given)) for given in ("143", "4"))
    assert float(together[1]["output_0"]) == pytest.approx(float(alone[0]["output_0"]), rel=1e-5)


def test_a_collate_that_needs_real_targets_is_named_in_prediction(cli, own):
    own(like("MeanOverTokens", PREDICTING.format(sample="torch.ones(3).long()")))()
    done = cli.run("predict.py", RUN, "a", status=2)
    assert "each sample that collate() gets is (inputs, 0)" in done.err


def test_predictions_keep_the_columns_that_the_first_row_lacks(cli, own):
    own("""
        class Own(Task):
            def fit(self, run): return {"val/loss": 0}
            def load_model(self, run_dir): return None
            def predict(self, model, inputs): return [{"id": 0}, {"id": 1, "box": 0.5}]
    """)()
    cli.run("predict.py", RUN, "a", "-o", "out.csv")
    assert list(csv.reader(Path("out.csv").read_text().splitlines())) == [
        ["id", "box"],
        ["0", ""],
        ["1", "0.5"],
    ]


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


CONTINUING = """
    class Own(Task):
        def fit(self, run):
            saved = run.dir / "saved"
            for epoch in range(int(saved.read_text()) if saved.exists() else 0, 4):
                run.log({"train/loss": epoch}, step=100 * epoch)
                run.log({"val/loss": epoch}, step=epoch)
                if epoch == 2 and "CRASH" in os.environ:
                    os.kill(os.getpid(), 9)
                if "FORGETFUL" not in os.environ:
                    saved.write_text(str(epoch + 1))
            return {"val/loss": 0}
"""


@pytest.mark.parametrize("kind", ["CAREFUL", "FORGETFUL"])
def test_a_general_task_shows_each_point_once_whether_it_continues_or_starts_over(own, kind):
    train = own(CONTINUING)
    train(CRASH=1, status=-9, **{kind: 1})
    train()
    for name, steps in (("train/loss", [0, 100, 200, 300]), ("val/loss", [0, 1, 2, 3])):
        assert [row["step"] for row in history(RUN) if name in row] == steps


def test_a_tasks_metric_of_unknown_direction_asks_for_select_mode(own):
    train = own("""
        class OwnConfig(Config):
            select: Select = Select(metric="val/neg_mean_squared_error")

        class Own(Task):
            config: OwnConfig
            def fit(self, run): return {"val/neg_mean_squared_error": -1}
    """)
    assert_refused_before_training(train(status=2), "set select.mode to min or max")
    assert "Warning" not in train("select.mode=max").err
