"""Models, optimizers and data sets from other libraries, against plain loops."""

import copy
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from conformance import plain_loop, zoo
from engine import InputError
from engine.config.sections import Hardware
from engine.training.devices import blocks, recomputing
from harness import history, like, record, table, weights

RUN = Path("run")
SGD = "optim={name: sgd, lr: 0.1}"


def plain(optimizer_for, after_step=None, after_epoch=None, loss_of=None, drop_last=False, size=8):
    """Train the zoo's MLP for two epochs. The callbacks get the optimizer and a count."""
    plain_loop.seed("model")
    model, step = zoo.mlp(), 0
    optimizer, (x, y) = optimizer_for(model), torch.utils.data.default_collate(zoo.points("train"))
    for epoch in range(2):
        getattr(optimizer, "train", int)()
        for rows in torch.randperm(40, generator=plain_loop.generator("order", epoch)).split(size):
            if len(rows) == size or not drop_last:
                optimizer.zero_grad()
                (loss_of or cross_entropy)(model(x[rows]), y[rows]).backward()
                optimizer.step()
                (after_step or min)(step := step + 1, 0)
        getattr(optimizer, "eval", int)()
        (after_epoch or int)(epoch + 1)
    return model.state_dict()


KILLED_ONCE = """
    def after_step(self, model):
        if self.run.step == 8 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("every", [1, 100], ids=["within an epoch", "at an epoch's end"])
def test_a_schedule_free_optimizer_is_switched_as_by_hand_and_resumes_exactly(own, every):
    from schedulefree import AdamWScheduleFree

    optimizer = """
    def build_optimizer(self, model):
        return __import__("schedulefree").AdamWScheduleFree(model.parameters(), lr=0.05)
    """
    train = own(like("Plain", optimizer + KILLED_ONCE))
    train(f"train.checkpoint_every_steps={every}", status=-9)
    train(f"train.checkpoint_every_steps={every}")
    expected = plain(lambda model: AdamWScheduleFree(model.parameters(), lr=0.05))
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(RUN, name), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "arguments", ["t_initial=3", "t_initial=10, t_in_epochs=False, warmup_t=3"]
)
def test_timms_schedulers_count_epochs_or_steps(own, arguments):
    from timm.scheduler import CosineLRScheduler

    scheduler = f"""
    def build_scheduler(self, optimizer, total_steps):
        return __import__("timm.scheduler").scheduler.CosineLRScheduler(optimizer, {arguments})
    """
    train, built = own(like("Plain", scheduler + KILLED_ONCE)), []
    train(SGD, status=-9)
    train(SGD)

    def optimizer_for(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        built.append(CosineLRScheduler(optimizer, **eval(f"dict({arguments})")))
        return optimizer

    expected = plain(
        optimizer_for, lambda n, _: built[0].step_update(n), lambda n: built[0].step(n)
    )
    torch.testing.assert_close(weights(RUN), expected, rtol=0, atol=0)


def contrastive(outputs, _):
    return cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def test_a_loss_that_gathers_from_all_ranks_trains_and_scores_as_on_one_device(own):
    gathering = """
        splittable = False

        def loss(self, outputs, targets):
            from torch.distributed.nn import all_gather

            if torch.distributed.is_initialized():
                outputs = torch.cat(all_gather(outputs))
            return nn.functional.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))
    """
    train, keys = own(like("Plain", gathering)), [SGD, "loader={batch_size: 6, drop_last: true}"]
    assert "multiple" in train(*keys, "hardware.devices=2", "loader.batch_size=5", status=2).err
    train(*keys, "hardware.devices=2")
    sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
    expected = plain(sgd, loss_of=contrastive, drop_last=True, size=6)
    torch.testing.assert_close(weights(RUN), expected)
    on_two = history(RUN)
    RUN.rename("two")
    train(*keys)
    assert on_two[-1] == pytest.approx(history(RUN)[-1], rel=1e-5) and on_two[-1]["step"] == 12


def test_drop_last_ends_a_streams_pass_at_its_last_whole_batch(own):
    stream = """
        def samples(self, split):
            methods = {"__iter__": lambda _: iter(zoo.points(split))}
            return type("Stream", (torch.utils.data.IterableDataset,), methods)()

        def loss(self, outputs, targets):
            assert len(targets) == 13 or not torch.is_grad_enabled()
            return super().loss(outputs, targets)
    """
    own(like("Plain", stream))("loader={batch_size: 13, drop_last: true}")
    assert [row["step"] for row in history(RUN)] == [3, 6]


def test_getitems_reads_whole_batches_but_never_passes_an_override_by(own):
    data = """
        def samples(self, split):
            class Batched:
                def __len__(self): return zoo.SIZES[split]
                def __getitem__(self, index): raise AssertionError("one by one")
                def __getitems__(self, indices): return [zoo.points(split)[n] for n in indices]

            class Overriding(Batched):
                def __getitem__(self, index): return zoo.points(split)[index]

            if split == "val":
                Batched.__getitems__ = lambda *_: 1 / 0
                return Overriding()
            return torch.utils.data.Subset(Batched(), range(40))
    """
    own(like("Plain", data))(SGD)
    expected = plain(lambda model: torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(weights(RUN), expected, rtol=0, atol=0)


def test_a_task_can_be_sent_to_a_pool_of_processes(own):
    pooled = """
        def doubled(self, number):
            self.run.log({"from a worker": 1.0})
            return 2 * number + self.run.step

        def after_validation(self, model, metrics):
            with __import__("multiprocessing").Pool(1) as pool:
                self.run.log({"sum": sum(pool.map(self.doubled, [1, 2]))})
    """
    own(like("Plain", pooled))("train.epochs=1")
    assert history(RUN)[1:] == [{"step": 5, "sum": 16}]


DETECTOR = """
    container = {kind}

    def samples(self, split):
        draws = torch.Generator().manual_seed(0)
        images = [torch.randn(3, 4 + n * {ragged}, 5, generator=draws) for n in range(9)]
        return [(x, {{"boxes": torch.ones(n % 4, 4), "id": n}}) for n, x in enumerate(images)]

    def collate(self, samples):
        images, targets = map(self.container, zip(*samples))
        numbers = torch.arange(len(images))
        return (images, targets, [numbers] * 3), None

    def build_model(self):
        return nn.Conv2d(3, 1, 1)

    def forward(self, model, inputs):
        images, targets, fields = inputs
        assert [len(each) for each in fields] == [len(images)] * 3
        print("images", len(images), file=__import__("sys").stderr) if model.training else None
        if not model.training:
            return [{{"boxes": model(image).flatten()[: image.shape[1]]}} for image in images]
        errors = [model(x).mean() - len(t["boxes"]) for x, t in zip(images, targets, strict=True)]
        return {{"error": torch.stack(errors).square().mean()}}

    def loss(self, outputs, targets):
        return sum(outputs.values())

    def measure_batch(self, model, inputs, targets):
        return {{"found": [len(each["boxes"]) for each in self.forward(model, inputs)]}}

    def read_inputs(self, inputs):
        return [(text, torch.ones(3, int(text), 5)) for text in inputs]

    def describe(self, output):
        return {{"boxes": len(output["boxes"])}}
"""


@pytest.mark.parametrize(("kind", "ragged"), [("list", 1), ("tuple", 0)])
def test_three_images_are_cut_between_samples_and_three_fields_within(own, cli, kind, ragged):
    train = own(like("Plain", DETECTOR.format(kind=kind, ragged=ragged)))
    keys = [SGD, "loader.batch_size=3", "select={metric: val/found, mode: max}"]
    whole = train(*keys)
    assert "There is no val/loss" in whole.err and "val/loss" not in whole.result["metrics"]
    assert whole.result["metrics"]["val/found"] == 4 + 4 * ragged
    RUN.rename("whole")
    cut = train(*keys, "hardware.micro_batch=1")
    assert cut.err.count("images 1") == 18 and "images 3" not in cut.err
    torch.testing.assert_close(weights(RUN), weights(Path("whole")))
    rows = table(cli.run("predict.py", RUN, "2", "7", "3"))
    assert [row["boxes"] for row in rows] == ["2", "7", "3"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        self.layers, self.calls = nn.Sequential(spectral, nn.BatchNorm1d(6), nn.Dropout()), 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x).tanh() * random.random() / self.calls


def hugging_face(kind, **sizes):
    import transformers as hf

    config = hf.AutoConfig.for_model(kind, vocab_size=9, decoder_start_token_id=0, **sizes)
    auto = hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM
    tokens = torch.randint(1, 9, (3, 5))
    return auto.from_config(config), lambda model: model(tokens, labels=tokens).loss


def saved_bytes_and_gradients(model, loss_of):
    sizes = []
    for step in range(2):
        plain_loop.seed(step)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.nbytes) or x, lambda x: x
        ):
            loss = loss_of(model.train())
        loss.backward()
    return sum(sizes), [p.grad for p in model.parameters()], model.state_dict()


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: (nn.Sequential(Stateful(), Stateful()), lambda m: m(torch.randn(9, 6)).sum()), 2),
        (
            lambda: hugging_face(
                "gpt2", n_layer=3, n_embd=8, n_head=2, bos_token_id=0, eos_token_id=0
            ),
            3,
        ),
        (lambda: hugging_face("t5", num_layers=2, d_model=8, d_ff=8, d_kv=4, num_heads=2), 4),
    ],
    ids=["state in forward", "gpt2", "t5"],
)
def test_activation_checkpointing_changes_no_bit_and_keeps_less(build, count):
    model, loss_of = build()
    kept, *expected = saved_bytes_and_gradients(copy.deepcopy(model), loss_of)
    assert len(blocks.find(model, (), "")) == count
    recomputing.turn_on(model, Hardware(activation_checkpointing=True))
    fewer, *found = saved_bytes_and_gradients(model, loss_of)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert fewer < kept / 2


def test_the_blocks_of_vision_models_are_found_and_patterns_name_others():
    import timm

    with torch.device("meta"):
        vit, resnet = timm.create_model("vit_tiny_patch16_224"), timm.create_model("resnet18")
    assert blocks.find(vit, (), "") == blocks.find(vit, ["blocks.*"], "") == list(vit.blocks)
    assert [type(each).__name__ for each in blocks.find(resnet, (), "")] == ["BasicBlock"] * 8
    assert blocks.find(vit, ["*.mlp"], "") == [block.mlp for block in vit.blocks]
    with pytest.raises(
        InputError, match="key: 'layers.*' matches no module. The model has patch_e"
    ):
        blocks.find(vit, ["layers.*"], "key")


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_models_own_checkpointing_and_ours_work_under_ddp(own, is_reentrant):
    model = f"""
    def build_model(self):
        class Own(nn.Sequential):
            def forward(self, x):
                if {is_reentrant}:
                    return zoo.checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)
                return super().forward(x)

        return Own(*zoo.mlp())
    """
    train = own(like("Plain", model + KILLED_ONCE))
    keys = [SGD, "hardware.devices=2", f"hardware.activation_checkpointing={not is_reentrant}"]
    train(*keys, status=1)
    train(*keys)
    expected = plain(lambda model: torch.optim.SGD(model.parameters(), 0.1))
    torch.testing.assert_close(weights(RUN), expected)
    assert record(RUN)["exact"] is True
