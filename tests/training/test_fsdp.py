"""FSDP beside one device and DDP. tests/conformance/test_sharded.py has the zoo."""

import json
from pathlib import Path

import pytest
import torch

from harness import assert_same_run, history, like, record, weights

RUN, ONE, FSDP = Path("run"), Path("one"), "hardware.strategy=fsdp"
PLAIN = "model={batch_norm: false, dropout: 0}"


@pytest.fixture
def sharded(cli):
    def train(count, name, folder, *keys, **options):
        command = ["train.py", "-c", cli.config(name), "--run-dir", folder, FSDP, *keys]
        return cli.on_ranks(count, *command, **options)

    return train


def assert_close_runs(one, two, tolerance=1e-5):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(one, name), weights(two, name), rtol=0, atol=tolerance)
    rows = [[*history(run), record(run)["metrics"]] for run in (one, two)]
    for ours, theirs in zip(*rows, strict=True):
        assert ours == pytest.approx(theirs, rel=100 * tolerance)


def test_uneven_batches_and_micro_batches_match_one_device(cli):
    same = [PLAIN, "data.train=67", "optim.l2=0.01", "train.clip_norm=0.5", "train.ema=0.9"]
    cli.train("toy", ONE, *same)
    cli.train("toy", RUN, *same, FSDP, "hardware.devices=3", "hardware.micro_batch=2")
    assert_close_runs(RUN, ONE)
    moments = [torch.load(run / "last.pt")["optimizer"]["state"] for run in (RUN, ONE)]
    torch.testing.assert_close(*moments)


@pytest.mark.parametrize(("count", "precision"), [(2, "bf16"), (3, "fp32")])
def test_a_kill_changes_no_bit(sharded, count, precision):
    keys = ["train.checkpoint_every_steps=1", "train.ema=0.9", f"hardware.precision={precision}"]
    sharded(count, "toy", "unbroken", *keys)
    sharded(count, "toy", RUN, *keys, status=-9, TOY_SIGNAL="SIGKILL in training pass 14")
    assert "Continuing after step" in sharded(count, "toy", RUN, *keys).err
    assert_same_run(RUN, Path("unbroken"))
    assert record(RUN)["exact"] is True


def test_a_run_goes_on_with_other_ranks_and_another_strategy(cli, sharded):
    keys = [PLAIN, "schedule.name=constant", "train.ema=0.9"]
    cli.train("toy", ONE, *keys)
    cli.train("toy", RUN, *keys, "train.epochs=1")
    sharded(3, "toy", RUN, *keys, "train.epochs=2")
    sharded(2, "toy", RUN, *keys, "train.epochs=3")
    sharded(2, "toy", RUN, *keys, "hardware.strategy=ddp")
    assert_close_runs(RUN, ONE)


def test_running_out_of_memory_is_mended_and_otherwise_suggests_sharding(cli):
    cli.train("toy", ONE, PLAIN)
    done = cli.train(
        "toy",
        RUN,
        PLAIN,
        FSDP,
        "hardware.devices=2",
        "loader.eval_batch_size=4",
        TOY_SAMPLES_THAT_FIT=2,
        TOY_FAULTY_RANK=1,
    )
    assert "so now 2 at a time" in done.err
    torch.testing.assert_close(weights(RUN), weights(ONE))
    message = cli.train("toy", "small", status=1, TOY_SAMPLES_THAT_FIT=2).err
    assert "hardware.activation_checkpointing" in message and "hardware.strategy=fsdp" in message


EXPERTS = """
    def build_model(self):
        def mixed(layer, x):
            chosen = (x[:, 0] * 9).round().long() % 5
            out = torch.zeros_like(x)
            for number in chosen.unique().tolist():
                out[chosen == number] = layer.experts[number](x[chosen == number])
            return out * layer.scale

        layers = [zoo.Layer(mixed), zoo.Layer(mixed)]
        for layer in layers:
            layer.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(6))
            layer.scale = nn.Parameter(torch.tensor(0.9))
        return zoo.mlp(*layers)
"""


def test_experts_that_one_rank_or_none_uses_and_scalars(own, cli, sharded):
    own(like("Plain", EXPERTS))
    keys = ["optim={name: adamw, weight_decay: 0.5}", "train={clip_norm: 0.5, ema: 0.9}"]
    cli.train("own", ONE, *keys)
    sharded(2, "own", RUN, *keys)
    assert_close_runs(RUN, ONE)
    done = sharded(2, "own", "apart", 'hardware.shard=["*.experts"]', status=1)
    assert "The ranks have called different blocks" in done.err


LANGUAGE_MODEL = """
    def samples(self, split):
        draws = torch.Generator().manual_seed(len(split))
        tokens = torch.randint(1, 7, (zoo.SIZES[split] - 3, 4), generator=draws)
        return [(x, x.flip(0)) for x in tokens]

    def build_model(self):
        import peft, transformers as hf

        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 2}
        config = hf.T5Config(vocab_size=7, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        model = hf.T5ForConditionalGeneration(config)
        if not self.config.train.save_frozen:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
        return model

    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return {"input_ids": x, "labels": y}, y

    def forward(self, model, inputs):
        return model(**inputs)

    def loss(self, outputs, targets):
        return outputs.loss

    def measure_batch(self, model, inputs, targets):
        x = inputs["input_ids"]  # The ranks' batches ask for different numbers of tokens.
        return {"tokens": model.generate(input_ids=x, max_new_tokens=int(x[0, 0])).tolist()}

    def summarize(self, values):
        if len(values["tokens"]) > 2 and os.environ.get("RANK", "0") == "0":
            (self.run.dir / "tokens.json").write_text(str(values["tokens"]))
        return {}

    def score(self, model, split):
        tokens = model.generate(input_ids=torch.ones(1, 2).long(), max_new_tokens=3)
        return {f"{split}/sum": tokens.sum()}

    splittable = None
"""


@pytest.mark.parametrize("keys", [[], ["train.save_frozen=false"]], ids=["whole", "adapter"])
def test_t5_trains_and_generates_as_on_one_device(own, cli, sharded, keys):
    own(like("Plain", LANGUAGE_MODEL))
    cli.preload("peft", "transformers:T5ForConditionalGeneration")
    keys = [*keys, "optim={name: sgd, lr: 0.1}", "loader.eval_batch_size=5"]
    cli.train("own", ONE, *keys)
    sharded(3, "own", RUN, *keys, "hardware.activation_checkpointing=true")
    assert_close_runs(RUN, ONE)
    tokens = [json.loads((run / "tokens.json").read_text()) for run in (RUN, ONE)]
    assert tokens[0] == tokens[1] and len(tokens[0]) == 18


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("hardware.precision=fp16", "Use bf16"),
        ("hardware.channels_last=true", "turn channels_last off"),
        ("optim.name=adafactor", "cannot shard Adafactor"),
        ("hardware.shard=[blocks]", "'blocks' matches no module"),
    ],
)
def test_what_cannot_work_is_refused_before_training(sharded, key, reason):
    assert reason in sharded(2, "toy", RUN, key, status=2).err and not (RUN / "last.pt").exists()
