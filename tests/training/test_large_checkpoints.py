"""Checkpoints without frozen weights, and those that are written while training goes on."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine.training.devices.shards import checksum
from harness import assert_same_run, history, like, record, until, weights

RUN, LEAN = Path("run"), "train.save_frozen=false"
FROZEN = """
    def build_model(self):
        body = nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 6)).requires_grad_(False)
        if "OTHER" in os.environ:
            body[0].weight.copy_(body[0].weight.flip(0))
        return zoo.mlp(body)

    def read_inputs(self, inputs):
        return [("a", torch.ones(4))]
"""


def test_a_run_without_frozen_weights_does_all_that_a_whole_one_does(own, cli):
    train, keys = own(like("Plain", FROZEN)), ["train.ema=0.9", "train.epochs=3"]
    train(*keys)
    whole = RUN.rename("whole")
    train(LEAN, "train.ema=0.9")
    assert "1.0.weight" in train(LEAN, *keys, status=2, OTHER=1).err
    train(LEAN, *keys)
    assert history(RUN) == history(whole) and record(RUN)["exact"] is True
    assert set(weights(RUN)) == {"0.weight", "0.bias", "3.weight", "3.bias"}
    assert torch.load(whole / "last.pt")["ema"].keys() == weights(RUN).keys()
    for command, *rest in [("evaluate.py", "--split", "val"), ("predict.py", "a")]:
        assert cli.run(command, RUN, *rest).out == cli.run(command, whole, *rest).out
    assert "train.save_frozen" in cli.run("predict.py", RUN, "a", status=2, OTHER=1).err
    cli.run("export.py", RUN, "-o", "model.safetensors")
    expected = weights(whole, "best.pt")
    torch.testing.assert_close(load_file("model.safetensors"), expected, rtol=0, atol=0)
    cli.train("own", "next", f"train.init_from={RUN}", "train.epochs=0")
    torch.testing.assert_close(weights(Path("next")), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["MomentumEncoder", "AdapterThatMerges", "ThawedOnce"])
def test_frozen_weights_that_change_are_kept(own, cli, case):
    train, keys = own(like(case)), ["optim.lr=0.1", "train.epochs=3"]
    expected = train(*keys).result["metrics"]
    whole = RUN.rename("whole")
    train(LEAN, "optim.lr=0.1")
    assert train(LEAN, *keys).result["metrics"] == expected
    cli.run("export.py", RUN, "-o", "model.pth")
    torch.testing.assert_close(torch.load("model.pth"), weights(whole, "best.pt"), rtol=0, atol=0)


def test_the_test_set_gets_the_best_epochs_weights_though_they_were_thawed_since(own):
    thawing = """
    def load_data(self):
        return super().load_data() | {"test": zoo.points("val")}

    def score(self, model, split):
        return {"val/age": self.run.step} if split == "val" else {}

    def after_validation(self, model, metrics):
        model.requires_grad_(True)
    """
    keys = [LEAN, "optim.lr=0.1", "select={metric: val/age, mode: min}"]
    metrics = own(like("Plain", FROZEN + thawing))(*keys).result["metrics"]
    assert "1.0.weight" in weights(RUN).keys() - weights(RUN, "best.pt").keys()
    assert metrics["test/loss"] == history(RUN)[0]["val/loss"] != history(RUN)[1]["val/loss"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_checksum_follows_the_bits_and_not_the_layout(dtype):
    weight = (torch.rand(8, 8, 2, 2, generator=torch.Generator().manual_seed(0)) * 99).to(dtype)
    assert checksum(weight.to(memory_format=torch.channels_last)) == checksum(weight)
    changed = weight.clone()
    changed[3, 3, 1, 1] += 1
    others = [changed, weight.flip(0), weight.flip(1), weight.transpose(0, 1), weight.view(8, 32)]
    assert len({checksum(each) for each in [weight, *others]}) == 6


# It has 9 MiB of weights. With SLOW_DISK=n, the n-th file waits for `open` before it is synced.
LARGE = """
    def build_model(self):
        return zoo.mlp(nn.Linear(6, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 6))

    def load_data(self):
        import itertools, time
        sync, numbers = os.fsync, itertools.count(1)

        def slow(descriptor):
            if ".pt." in os.readlink(f"/proc/self/fd/{descriptor}") and self.run.step:
                if next(numbers) == int(os.environ.get("SLOW_DISK", 0)):
                    open("held", "w").close()
                    while not os.path.exists("open"):
                        time.sleep(0.01)
                    if "FULL" in os.environ:
                        raise OSError(28, "No space left on device")
            sync(descriptor)

        os.fsync = slow
        return super().load_data()

    def score(self, model, split):
        assert "BUG" not in os.environ
        return {f"{split}/age": self.run.step}
"""
KEYS = ["select={metric: val/age, mode: max}", "train={epochs: 3, log_every_steps: 1}"]


@pytest.fixture
def large(own, cli):
    own(like("Plain", LARGE))
    command = ["train.py", "-c", cli.config("own"), *KEYS, "--run-dir"]
    return lambda run, *keys, **options: cli.start(*command, run, *keys, **options)


def epochs_in_checkpoints():
    return [torch.load(RUN / name)["epoch"] for name in ("last.pt", "best.pt")]


def test_training_goes_on_while_a_copy_is_written_and_a_kill_leaves_a_matching_pair(large):
    large("unbroken", "train.keep_every_epochs=1").wait()
    assert Path("unbroken/best.pt").samefile("unbroken/epoch-3.pt")
    running = large(RUN, SLOW_DISK=2)
    until(lambda: Path("held").exists() and '"step": 10' in (RUN / "metrics.jsonl").read_text())
    assert not (RUN / "last.pt").exists()
    Path("open").touch()
    running.wait()
    assert_same_run(RUN, Path("unbroken"))

    for file in ("held", "open"):
        os.remove(file)
    RUN.rename("slow")
    running = large(RUN, SLOW_DISK=6)  # The second epoch's best.pt is on the disk by then.
    until(lambda: Path("held").exists() and '"step": 15' in (RUN / "metrics.jsonl").read_text())
    os.kill(running.pid, signal.SIGKILL)
    running.wait(-9)
    assert epochs_in_checkpoints() == [1, 1]
    first = weights(Path("unbroken"), "epoch-1.pt")
    torch.testing.assert_close(weights(RUN), first, rtol=0, atol=0)
    large(RUN).wait()
    assert_same_run(RUN, Path("unbroken"))
    assert not list(RUN.glob(".*.partial"))


@pytest.mark.parametrize(("file", "epoch"), [(5, 1), (6, 1), (10, 2)])
def test_a_full_disk_ends_the_run_and_leaves_a_matching_pair(large, file, epoch):
    Path("open").touch()
    assert "No space left on device" in large(RUN, SLOW_DISK=file, FULL=1).wait(1).err
    assert epochs_in_checkpoints() == [epoch, epoch] and record(RUN)["status"] == "failed"


def test_a_bug_in_a_large_models_validation_does_not_cost_the_epoch(large):
    large(RUN, BUG=1).wait(1)
    assert "Continuing after step 5" in large(RUN).wait().err


def test_a_folder_is_exported_by_the_models_own_method_and_replaces_only_an_export(own, cli):
    saving = """
        class tokenizer:
            def save_pretrained(folder): (folder / "vocab.txt").write_text("a")

        def build_model(self):
            model = zoo.mlp()
            if "BARE" not in os.environ:
                model.save_pretrained = lambda to: torch.save(model.state_dict(), to / "own.bin")
            return model
    """
    own(like("Plain", saving))()
    for _ in range(2):
        cli.run("export.py", RUN, "-o", "out/")
    torch.testing.assert_close(torch.load("out/own.bin"), weights(RUN, "best.pt"), rtol=0, atol=0)
    assert json.loads(Path("out/description.json").read_text())["files"] == ["own.bin", "vocab.txt"]
    Path("out/notes.txt").touch()
    assert "holds notes.txt" in cli.run("export.py", RUN, "-o", "out", status=2).err
    assert "save_pretrained" in cli.run("export.py", RUN, "-o", "new/", status=2, BARE=1).err
    assert Path("out/notes.txt").exists() and not Path("new").exists()


def test_an_adapter_is_not_exported_without_other_weights_that_have_learned(own, cli):
    adapted = """
        def build_model(self):
            import peft

            model = peft.get_peft_model(zoo.mlp(), peft.LoraConfig(target_modules=["0"]))
            model.base_model.model[2].requires_grad_(True)
            return model
    """
    cli.preload("peft")
    own(like("Plain", adapted))()
    assert "model.2.weight" in cli.run("export.py", RUN, "-o", "out/", status=2).err
    assert not Path("out").exists()


def test_a_frozen_backbone_is_written_once_for_last_and_best(own, cli):
    frozen = LARGE.replace("nn.Linear(1500, 1500)", "nn.Linear(1500, 1500).requires_grad_(False)")
    train = own(like("Plain", frozen))
    train(*KEYS, "train.epochs=2")
    assert (RUN / "best.pt").samefile(RUN / "last.pt")
    metrics = train(*KEYS).result["metrics"]
    assert torch.load(RUN / "best.pt")["metrics"]["val/loss"] == metrics["val/loss"]
    scored = cli.run("evaluate.py", RUN, "--split", "val").result
    assert scored == {key: value for key, value in metrics.items() if key.startswith("val/")}
