"""What a step uploads to a GPU and when it waits for it, counted on the stand-in in fake_cuda.py.

That computes on the CPU, so a run on it must also end with the bits of a run on the CPU.
"""

import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import assert_same_run, on_two_ranks, record

RUN, PLAIN = Path("run"), Path("plain")
POINTS = """
from fake_cuda import OnTheCard, card
from torch.utils.data import TensorDataset, random_split

class Own(OnTheCard, SupervisedTask):
    config: Config

    def load_data(self):
        fixed = torch.Generator().manual_seed(0)
        self.x = torch.randn(100, 50, generator=fixed)
        self.y = (self.x[:, 0] > 0).long()
        train, val = random_split(TensorDataset(self.x, self.y), [80, 20], fixed)
        return {"train": train, "val": val}

    def build_model(self):
        return nn.Sequential(nn.Linear(50, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)
"""
DATA_BYTES, BATCH_BYTES = 100 * 50 * 4, 8 * 50 * 4
QUIET = [*range(3, 9), *range(10, 19)]  # of 2 x 10 steps: neither the first nor an epoch's last


def points(lines=""):
    return POINTS + textwrap.indent(textwrap.dedent(lines), "    ")


def shipped(name, base):
    return f"import tasks.{name}\nfrom fake_cuda import OnTheCard, card\n" + (
        f"class Own(OnTheCard, tasks.{name}.{base}):\n    pass\n"
    )


def events(kind, steps=None):
    by_step = json.loads(Path("card.json").read_text())
    chosen = by_step.values() if steps is None else [by_step[str(step)] for step in steps]
    return [what for each in chosen for name, what in each if name == kind]


@pytest.fixture
def both(cli, own):
    """Trains a task on the CPU and on the card, and requires the same result."""

    def train(code, *overrides, **environment):
        on_card = own(code)
        cli.train("own", PLAIN, *overrides)
        done = on_card(*overrides, CARD=1, **environment)
        assert_same_run(RUN, PLAIN)
        return done

    return train


def test_data_in_memory_is_uploaded_once_and_steps_neither_upload_nor_wait(both):
    parts = """
    def loss(self, outputs, targets):
        return {"loss": nn.functional.cross_entropy(outputs, targets), "number": 0.5}
    """
    both(points(parts), "optim.l2=0.01", "train={clip_norm: 1, ema: 0.5}")
    assert events("upload").count(DATA_BYTES) == 1  # for both splits
    assert events("upload", QUIET) == events("wait", QUIET) == []


def test_a_long_pass_uploads_its_row_numbers_in_parts(both):
    few = "import engine.training.data.gpu_cache as cache; cache.BATCHES_PER_UPLOAD = 3"
    both(few + POINTS, "train={accumulate: 2, steps_per_epoch: 7}")
    assert 3 * 8 * 8 in events("upload") and events("wait", [3, 4, 5]) == []


def test_data_that_would_crowd_the_card_goes_batch_by_batch_without_waits(both):
    done = both(points(), CARD_FREE=2 * DATA_BYTES)
    assert "read from RAM" in done.err and DATA_BYTES not in events("upload")
    assert events("upload", QUIET) == [BATCH_BYTES, 8 * 8] * len(QUIET)
    assert events("wait", QUIET) == []


def test_an_upload_that_runs_out_of_memory_is_given_up(both):
    assert "read from RAM" in both(points(), CARD_LARGEST=DATA_BYTES - 1).err


@pytest.mark.parametrize("when", ["self.run.step == 5", "not model.training"])
def test_the_data_leaves_the_card_before_a_batch_is_cut(both, when):
    short = f"""
    def forward(self, model, inputs):
        outputs = super().forward(model, inputs.mul_(2))
        if {when} and card.bytes_uploaded_and_alive() >= {DATA_BYTES}:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return outputs
    """
    done = both(points(short))
    assert "GPU memory is short" in done.err and "Out of memory at" not in done.err
    assert record(RUN)["resolved"]["micro_batch"] is None
    assert DATA_BYTES not in events("upload", QUIET[-9:])


@pytest.mark.parametrize(
    "hook",
    [
        "def after_validation(self, model, metrics): self.x.numpy()[:] *= 2",
        "def after_step(self, model): self.x.numpy()[:] += 0.1",
        "def sample_order(self, epoch): self.x.numpy()[:] += epoch; return range(80)",
        "def train_step(self, step): super().train_step(step); self.x += step.number == 5",
        "def augment(self, x, y): return torch.from_numpy(x.numpy() + np.random.rand()), y",
        "def loss_count(self, inputs, targets): return len(targets.numpy())",
    ],
    ids=lambda hook: hook[4 : hook.index("(")],
)
def test_a_hook_may_change_the_data_or_need_it_on_the_cpu(both, hook):
    both(points(hook))


def test_padding_in_data_on_the_card_is_still_found(own):
    padded = POINTS.replace('return {"train"', 'self.y[val.indices[0]] = -100; return {"train"')
    assert "The targets hold -100" in own(padded)("train.epochs=1", CARD=1).err


def test_a_resume_on_a_fuller_card_is_exact(cli, own):
    own(POINTS)("train.epochs=1", CARD=1)
    cli.run("train.py", "--resume", RUN, "train.epochs=2", CARD=1, CARD_FREE=0)
    cli.train("own", PLAIN)
    assert_same_run(RUN, PLAIN)


def test_ranks_share_the_loss_of_an_update_without_waiting(cli, own):
    own(points("def train_step(self, step): super().train_step(step)"))
    command = ["train.py", "-c", cli.config("own"), "--run-dir", RUN]
    on_two_ranks(lambda **rank: cli.start(*command, **rank), CARD=1)
    assert events("wait", QUIET) == []


def test_an_epochs_clock_stops_after_the_card_has_finished(own):
    slow = """
    def forward(self, model, inputs):
        if self.run.step == 9 and model.training:
            card.queued_seconds = 1.5
        return super().forward(model, inputs)
    """
    own(points(slow))("train.epochs=1", CARD=1)
    assert json.loads((RUN / "metrics.jsonl").read_text())["time/epoch_seconds"] > 1.5


AUGMENT = "data.augment={flip: true, rotate: 20, contrast: 0.3, brightness: 0.2, mixup: 0.4}"
IMAGES = [AUGMENT, "loss.class_weights=balanced", "model.hidden=2"]
DIGITS = [*IMAGES, "loader.batch_size=144"]  # 10 steps an epoch


@pytest.mark.parametrize("free", [2**30, 1000])
def test_images_are_augmented_on_the_card_with_the_cpus_draws(both, free):
    both(shipped("image", "ImageTask"), *DIGITS, CARD_FREE=free)
    assert events("wait", QUIET) == []
    assert (144 * 64 in events("upload", QUIET)) == (free == 1000)  # a batch of pixels
    assert 144 * 6 * 4 in events("upload", QUIET)  # the draws for its rotation


def test_a_folders_cache_is_kept_on_the_card(both):
    rng = np.random.default_rng(0)
    for number in range(50):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (9, 9, 3), np.uint8)).save(folder / f"{number}.png")
    keys = ["data={name: folder, path: photos}", "loader={batch_size: 4, num_workers: 1}"]
    both(shipped("image", "ImageTask"), *keys, *IMAGES)
    assert events("upload").count(50 * 243) == 1 and 4 * 243 not in events("upload", QUIET)


def test_an_override_of_the_image_tasks_augment_stays_on_the_cpu(both):
    override = "    def augment(self, x, y): return torch.from_numpy(255 - x.numpy()), y"
    both(shipped("image", "ImageTask") + override, *DIGITS, "train.epochs=1")


def test_a_batch_that_is_too_large_to_augment_on_the_card_is_done_on_the_cpu(both):
    large = """
    augment_on_device = True

    def augment(self, x, y):
        return x.add_(1).repeat(1, 50)[:, :50].clone(), y
    """
    done = both(points(large), CARD_LARGEST=2 * DATA_BYTES)
    assert done.err.count("Out of memory in augment()") == 1
    assert record(RUN)["exact"] is False


def test_an_update_that_changes_its_batch_in_place_does_not_change_the_next(cli, own):
    twice = """
    def train_step(self, step):
        for _ in range(2):
            step.update(lambda model, x, y: self.loss(self.forward(model, x.mul_(2)), y))
    """
    own(points(twice))(CARD=1)
    assert DATA_BYTES in events("upload") and events("wait", QUIET) == []
    cli.train("own", PLAIN, CARD=1, CARD_FREE=0)
    assert_same_run(RUN, PLAIN)


@pytest.mark.parametrize("model", ["gcn", "sage", "gat"])
def test_a_full_batch_graph_stays_on_the_card(both, model):
    keys = ["loader={batch_size: 1, num_workers: 1}", "train.epochs=6", f"model.name={model}"]
    both(shipped("graph", "GraphTask"), *keys, "train.eval_every_epochs=1")
    assert 34 * 34 * 4 in events("upload", [0]) and events("upload", range(1, 5)) == []


def test_self_play_follows_the_precision_and_matches_do_not(own):
    watched = """
    def forward(self, model, inputs):
        outputs = super().forward(model, inputs)
        if self.run.step and not torch.is_grad_enabled():
            who = "self-play" if len(inputs) == 8 else "match"
            with open("seen.txt", "a") as file:
                print(who, outputs.dtype, torch.backends.cuda.matmul.allow_tf32, file=file)
        return outputs
    """
    keys = ["play={games: 8, batches_per_epoch: 3, memory: 400, warmup_moves: 20}"]
    keys += ["matches={val_games: 2, test_games: 2}", "model={channels: 2, layers: 1, hidden: 8}"]
    own(shipped("reversi", "ReversiTask") + watched)(*keys, "hardware.precision=bf16")
    seen = set(Path("seen.txt").read_text().splitlines())
    assert seen == {"self-play torch.bfloat16 True", "match torch.float32 False"}
