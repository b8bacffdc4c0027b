"""Branches, against runs that made the same change by a schedule or by hand."""

import shutil
from pathlib import Path

import pytest
import torch

from conformance import plain_loop, zoo
from engine.report import reading, views
from harness import contents, history, like, record, results, weights

PARENT, BRANCH = Path("parent"), Path("branch")
FLAT = ["schedule={name: constant, warmup_epochs: 0}", "train.keep_state_every_epochs=1"]


@pytest.fixture
def branch(cli):
    def run(state, *keys, folder=BRANCH, **options):
        return cli.run("train.py", "--branch", state, "--run-dir", folder, *keys, **options)

    return run


def assert_continues(branch, whole, step):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(branch, name), weights(whole, name), rtol=0, atol=0)
    assert history(branch) == [row for row in history(whole) if row["step"] > step]
    assert record(branch)["metrics"] == record(whole)["metrics"] and record(branch)["exact"]


@pytest.mark.parametrize("devices", [1, 2])
def test_an_unchanged_branch_is_its_parent_and_a_tenth_of_the_rate_a_step_schedule(
    cli, branch, devices
):
    keys = [*FLAT, f"hardware.devices={devices}", "train.ema=0.9", "optim.lr=0.25"]
    cli.train("toy", PARENT, *keys)
    before = contents(PARENT)
    branch(PARENT / "state-2.pt", folder="same")
    assert_continues(Path("same"), PARENT, 10)

    branch(PARENT / "state-2.pt", "optim.lr=0.025")
    cli.train("toy", "stepped", *keys, "schedule={name: step, every_epochs: 2}")
    # Their best.pt may differ, as the parent no longer has a best model from before the branch.
    torch.testing.assert_close(weights(BRANCH), weights(Path("stepped")), rtol=0, atol=0)
    assert history(BRANCH) == [row for row in history(Path("stepped")) if row["step"] > 10]
    assert contents(PARENT) == before and not list(BRANCH.glob(".*partial"))
    parent = record(BRANCH)["parent"]
    assert (parent["run"], parent["step"]) == (str(PARENT.absolute()), 10)
    assert parent["changes"] == {"optim.lr": [0.25, 0.025]} and parent["id"] == record(PARENT)["id"]

    assert "parent at step 10" in cli.run("compare.py", PARENT, BRANCH, "same").out
    curve = views._curves(reading.read_run(BRANCH, "b"), None, 100)["val/loss"]
    at_the_fork = [row["val/loss"] for row in history(PARENT) if "val/loss" in row][1]
    assert curve["epoch"] == [2, 3, 4] and curve["step"] == [10, 15, 20]
    assert curve["y"][0] == pytest.approx(at_the_fork, rel=1e-5)


def test_a_branch_from_within_an_epoch_outlives_its_parent_and_a_kill(cli, branch, reference):
    cli.train("toy", PARENT, status=143, TOY_SIGNAL="SIGTERM in training pass 13")
    branch(PARENT, status=-9, TOY_SIGNAL="SIGKILL in training pass 1")
    shutil.rmtree(PARENT)
    cli.run("train.py", "--resume", BRANCH)
    assert_continues(BRANCH, reference, 7)


def test_the_parents_best_model_is_kept_or_else_its_score_counts_for_patience(own, cli, branch):
    scores = """
        def score(self, model, split):
            return {f"{split}/loss": [5, 3, 4, 4, 2, 6, 6, 6, 6][self.run.step // 5 - 1]}
    """
    train = own(like("Plain", scores))
    train("train={epochs: 4, patience: 3, keep_state_every_epochs: 1}")
    branch("run/state-3.pt", folder="early")
    assert_continues(Path("early"), Path("run"), 15)
    train("train={epochs: 9, patience: 3, keep_state_every_epochs: 1}")  # best.pt moves on.
    branch("run/state-3.pt")
    assert_continues(BRANCH, Path("run"), 15)
    assert torch.load(BRANCH / "last.pt")["epoch"] == 8


@pytest.mark.parametrize("fixed", [[], ["train.steps_per_epoch=4"]], ids=["passes", "steps"])
def test_wsd_decays_over_its_last_epochs_also_with_another_batch_size(cli, branch, fixed):
    cli.train("toy", PARENT, *FLAT, *fixed, "train={epochs: 2, log_every_steps: 1}")
    keys = ["schedule={name: wsd, decay_epochs: 2}", "train.epochs=5", "loader.batch_size=18"]
    branch(PARENT, *keys, *(["train.steps_per_epoch=2"] if fixed else []))
    first = 8 if fixed else 10  # 70 samples are now 4 batches, so 2 steps.
    rates = {row["step"] - first: row["train/lr"] / 0.02 for row in history(BRANCH)}
    assert rates == pytest.approx({1: 1, 2: 1, 3: 1, 4: 0.75, 5: 0.5, 6: 0.25})
    assert torch.load(BRANCH / "last.pt")["total_steps"] == first + 6


def test_a_branch_into_the_decay_is_the_wsd_run_of_that_length(cli, branch):
    keys = ["schedule={name: wsd, decay_epochs: 1}", "train.keep_state_every_epochs=1"]
    cli.train("toy", PARENT, *keys, "train.epochs=6")
    cli.train("toy", "short", *keys, "train.epochs=3")
    branch(PARENT / "state-2.pt", "train.epochs=3")
    assert_continues(BRANCH, Path("short"), 10)


OWN_OPTIMIZER = """
    def samples(self, split):
        return [(x * float(os.environ.get("SCALE", 1)), y) for x, y in zoo.points(split)]

    def build_optimizer(self, model):
        kind = getattr(torch.optim, os.environ.get("KIND", "Adam"))
        return kind(model.parameters(), self.config.optim.lr)

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
"""


@pytest.mark.parametrize("kind", ["Adam", "RMSprop"])
def test_the_tasks_own_optimizer_and_other_data_apply_from_that_step_on(own, branch, kind):
    own(like("Plain", OWN_OPTIMIZER))("train.epochs=1", "optim.lr=0.1")
    done = branch("run", "train.epochs=2", "optim.lr=0.01", KIND=kind, SCALE=2)
    assert "other data than the parent's" in done.err
    assert ("starts with fresh state" in done.err) == (kind != "Adam")

    plain_loop.seed("model")
    model, (x, y) = zoo.mlp(), torch.utils.data.default_collate(zoo.points("train"))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch, (lr, scale) in enumerate([(0.1, 1), (0.01, 2)]):
        if epoch and kind != "Adam":
            optimizer = torch.optim.RMSprop(model.parameters())
        order = torch.randperm(40, generator=plain_loop.generator("order", epoch))
        for step, rows in enumerate(order.split(8), 5 * epoch):
            optimizer.param_groups[0]["lr"] = lr * 0.9**step
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows] * scale), y[rows]).backward()
            optimizer.step()
    torch.testing.assert_close(weights(BRANCH), model.state_dict())
    assert torch.load(BRANCH / "best.pt")["epoch"] == 2  # The parent's score is of other data.


def test_another_optimizer_seed_and_dropout_are_taken_and_the_rest_refused(branch, reference):
    more = ["train.epochs=5", "schedule.name=wsd"]
    done = branch(reference, *more, "optim.name=sgd", "seed=1", "model.dropout=0", folder="sgd")
    assert "starts with fresh state" in done.err and "other data" not in done.err
    refused = {
        "size mismatch": [reference, *more, "model.hidden=3"],
        "which counts those too": [reference, "optim.lr=0.1"],
        "holds only a model": [reference / "best.pt"],
        "has no state-1.pt": [reference / "state-1.pt"],
        "is not a run folder": ["nowhere"],
    }
    for message, arguments in refused.items():
        assert message in branch(*arguments, status=2).err and not BRANCH.exists()


def test_a_sweep_starts_every_trial_from_its_own_copy_of_one_state(cli, branch):
    cli.train("toy", PARENT, *FLAT, "train.epochs=2")
    keys = ["optim.lr=0.02,0.000001,0.00001", "train.epochs=6", "sweep={pruner: asha, parallel: 1}"]
    branch(PARENT, "train.epochs=6")
    sweep = cli.start("sweep.py", "--branch", PARENT, "--sweep-dir", "sweep", *keys, HOLD_AT_SAVE=1)
    sweep.until_held()
    shutil.rmtree(PARENT)
    Path("open-held").touch()
    sweep.wait()
    assert sorted(row["status"] for row in results(Path("sweep"))) == ["completed", *["pruned"] * 2]
    assert_continues(Path("sweep/trials/0"), BRANCH, 10)
    assert {row["epoch"] for row in history(Path("sweep/trials/1"))} == {3}


def test_any_kept_checkpoint_is_scored_and_exported_as_it_was_validated(cli):
    keys = ["train={keep_every_epochs: 1, keep_state_every_epochs: 1, ema: 0.9}"]
    cli.train("toy", PARENT, *keys)
    row = next(row for row in history(PARENT) if "val/loss" in row)
    for name in ("epoch-1.pt", "state-1.pt"):
        scores = cli.run("evaluate.py", PARENT / name, "--split", "val").result
        assert scores == {key: value for key, value in row.items() if key.startswith("val/")}
    exported = cli.run("export.py", PARENT / "epoch-1.pt", "-o", "first.pth").result
    torch.testing.assert_close(torch.load("first.pth"), weights(PARENT, "epoch-1.pt"))
    assert exported["metrics"]["val/loss"] == row["val/loss"]
    assert "epoch-4.pt" in cli.run("evaluate.py", PARENT / "epoch-9.pt", status=2).err


def test_other_data_is_scored_when_it_is_named_unless_its_classes_differ(own, cli):
    task = """
        from engine import Section

        class Data(Section):
            split: str = "val"
            classes: tuple[str, ...] = ("a", "b", "c")

        class OwnConfig(Config):
            data: Data = Data()

        class Own(zoo.Plain, SupervisedTask):
            config: OwnConfig

            def load_data(self):
                self.info["classes"] = list(self.config.data.classes)
                return {"train": zoo.points("train"), "val": zoo.points(self.config.data.split)}
    """
    own(task)()
    done = cli.run("evaluate.py", "run", "--split", "val", "data.split=train")
    model, (x, y) = zoo.mlp(), torch.utils.data.default_collate(zoo.points("train"))
    model.load_state_dict(weights(Path("run"), "best.pt"))
    expected = torch.nn.functional.cross_entropy(model(x), y).item()
    assert done.result["val/loss"] == pytest.approx(expected) and "other data" in done.err
    other = cli.run("evaluate.py", "run", "--split", "val", "data.classes=[b,c]", status=2)
    assert "other classes than the model has learned" in other.err


def test_a_sweep_ranks_its_trials_by_their_own_models_and_not_by_the_parents(cli, reference):
    keys = ["optim.lr=30,100", "train.epochs=5", "schedule.name=constant", "sweep.parallel=1"]
    cli.run("sweep.py", "--branch", reference, "--sweep-dir", "sweep", *keys)
    for number in "01":
        trial = Path("sweep/trials", number)
        assert record(trial)["metrics"]["val/loss"] == history(trial)[-1]["val/loss"]


def test_a_plateaus_reductions_stay_and_any_setting_of_an_own_optimizer_applies(own, branch):
    plateau = """
        def build_optimizer(self, model):
            return torch.optim.Adadelta(model.parameters(), 1.0, float(os.environ.get("RHO", 0.9)))

        def build_scheduler(self, optimizer, total_steps):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

        def score(self, model, split):
            return {f"{split}/loss": 1.0}
    """
    own(like("Plain", plateau))("train={epochs: 4, keep_state_every_epochs: 3}")
    branch("run/state-3.pt", RHO=0.5)
    assert history(BRANCH)[0]["train/lr"] == pytest.approx(0.01)
    group = torch.load(BRANCH / "last.pt")["optimizer"]["param_groups"][0]
    assert (group["rho"], group["lr"]) == (0.5, pytest.approx(0.001))


def test_the_schedule_follows_an_epoch_that_the_task_makes_shorter(own, branch):
    shorter = """
        def load_data(self):
            class Source(BatchSource):
                def __len__(self): return int(os.environ.get("BATCHES", 5))
                def example(self): return torch.zeros(2, 4)
                def next_batch(self, number): return torch.randn(2, 4), torch.zeros(2).long()
                def state_dict(self): return {}
                start = load_state_dict = lambda self, _: None

            return {"train": Source()}
    """
    keys = ["schedule.name=linear", "train={epochs: 4, keep_state_every_epochs: 2}", "optim.lr=1"]
    own(like("Plain", shorter))(*keys)
    branch("run/state-2.pt", "train.log_every_steps=1", BATCHES=2)
    assert [row["train/lr"] for row in history(BRANCH)] == [0.5, 0.375, 0.25, 0.125]


def test_a_branch_of_a_moved_run_goes_to_this_projects_runs(cli):
    cli.train("toy", PARENT, "output_dir=elsewhere", "train.epochs=1")
    done = cli.run("train.py", "--branch", PARENT)
    assert Path(done.result["run"]).parent == Path("runs").absolute()
