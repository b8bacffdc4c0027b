"""export.py on models as people write them. A file is right, or it is not written."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from conformance import zoo
from harness import like, on_two_ranks, weights


def export(cli, name, **options):
    return cli.run("export.py", "run", "-o", name, "--new-code", **options)


def shapes(forms):
    return {form["name"]: form["shape"] for form in forms}


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime.InferenceSession


TOKENS = """
from collections import namedtuple
Text = namedtuple("Text", "ids mask")
class Own(zoo.Plain, SupervisedTask):
    config: Config
    def samples(self, split):
        assert not os.path.exists("data is gone")
        return [(torch.arange(3 + n % 4) + n % 3, n % 3) for n in range(16)]
    def collate(self, samples):
        ids = nn.utils.rnn.pad_sequence([x for x, _ in samples], True, padding_value=9)
        return {"text": Text(ids, ids != 9), "none": None}, torch.tensor([y for _, y in samples])
    def build_model(self):
        return nn.ModuleDict({"words": nn.Embedding(10, 4), "head": nn.Linear(4, 3)})
    def forward(self, model, inputs):
        ids, mask = inputs["text"]
        embedding = model.words(ids) * inputs["text"].mask[..., None]
        mean = embedding.sum(1) / mask.sum(1).view(len(ids), 1)
        return {"logits": model.head(mean), "embedding": embedding}
    def loss(self, outputs, targets):
        return super().loss(outputs["logits"], targets)
    def measure(self, outputs, targets):
        return {}
"""


def test_nested_tokens_take_any_batch_size_and_length(cli, own, session):
    own(TOKENS)()
    Path("data is gone").touch()
    about = export(cli, "model.onnx").result
    free = ["batch", "length"]
    assert shapes(about["inputs"]) == {"text_ids": free, "text_mask": free}
    assert shapes(about["outputs"]) == {"logits": ["batch", 3], "embedding": [*free, 4]}
    onnx, state = session("model.onnx"), weights(Path("run"), "best.pt")
    assert [each.shape for each in onnx.get_inputs()] == [free, free]
    export(cli, "model.pt2")
    program = torch.export.load("model.pt2")
    assert not any(tensor.any() for tensor in program.example_inputs[0])
    for shape in [(1, 1), (33, 50)]:
        ids = torch.randint(9, shape, generator=torch.Generator().manual_seed(0))
        expected = state["words.weight"][ids].mean(1) @ state["head.weight"].T + state["head.bias"]
        (logits,) = onnx.run(["logits"], {"text_ids": ids.numpy(), "text_mask": ids.numpy() < 9})
        np.testing.assert_allclose(logits, expected, atol=1e-5)
        torch.testing.assert_close(program.module()(ids, ids < 9)[0], expected)


def test_a_language_model_takes_shorter_texts_than_it_trained_on(cli):
    Path("text").write_text("to be, or not to be\n" * 30)
    keys = ["data.path=text", "model={layers: 1, width: 8, context: 12}", "train.epochs=1"]
    recipe = cli.project / "recipes/language_model.yaml"
    quick = ["train.steps_per_epoch=2", "schedule.warmup_steps=0"]
    cli.run("train.py", "-c", recipe, "--run-dir", "run", *keys, *quick)
    done = export(cli, "model.pt2")
    assert done.result["axes"]["length"] == {"min": 1, "max": 12} and "1 to 12 only" in done.err
    extra = {"description": ""}
    model = torch.export.load("model.pt2", extra_files=extra).module()
    characters = json.loads(extra["description"])["notes"]["characters"]
    tokens = torch.tensor([[characters.index(each) for each in "to be, or no"]])
    torch.testing.assert_close(model(tokens[:, :3]), model(tokens)[:, :3])  # it is causal


def test_two_ranks_export_their_average_in_evaluation_mode(cli, own):
    own(like("DropoutAndBatchNorm"))
    command = ["train.py", "-c", cli.config("own"), "--run-dir", "run", "train.ema=0.9"]
    on_two_ranks(lambda **rank: cli.start(*command, "hardware.devices=2", "optim.lr=0.1", **rank))
    export(cli, "model.pt2")
    model, x = zoo.DropoutAndBatchNorm().build_model().eval(), torch.linspace(-1, 1, 28).view(7, 4)
    found = torch.export.load("model.pt2").module()(x)
    model.load_state_dict(weights(Path("run"), "best.pt"))
    torch.testing.assert_close(found, model(x))
    model.load_state_dict(weights(Path("run"), "last.pt"))
    assert not torch.allclose(found, model(x), atol=1e-3)


@pytest.mark.parametrize("case", ["TiedWeights", "AdapterThatMerges"])
def test_bare_weights_load_strictly_into_a_new_model(cli, own, case):
    own(like(case))("optim.lr=0.1")
    for name, read in [("model.safetensors", load_file), ("model.pth", torch.load)]:
        export(cli, name)
        zoo.CASES[case]().build_model().load_state_dict(state := read(name), strict=True)
        torch.testing.assert_close(state, weights(Path("run"), "best.pt"), rtol=0, atol=0)
        assert Path(name).stat().st_mode == Path("run/best.pt").stat().st_mode
    assert shapes(json.loads(Path("model.pth.json").read_text())["inputs"]) == {
        "input": ["batch", 4]
    }


@pytest.fixture(scope="module")
def plain_run(once, project):
    with once() as cli:
        cli.project = Path(shutil.copytree(project, "project")).absolute()
        header = "from conformance.zoo import CASES\nfrom engine import Config, SupervisedTask\n"
        (cli.project / "tasks/own.py").write_text(header + like("DropoutAndBatchNorm"))
        (cli.project / "own.yaml").write_text("task: own\ntrain: {epochs: 1}\n")
        cli.train("own", "run", "hardware.device=cpu")
        return Path("run").absolute()


@pytest.fixture
def returning(own, plain_run):
    """Gives a trained run another forward(), which returns an expression of `x` and `y`."""
    shutil.copytree(plain_run, "run")
    body = "def forward(self, model, x):\n    y = model(x)\n    return {}"
    return lambda expression: own(like("DropoutAndBatchNorm", body.format(expression)))


@pytest.mark.parametrize(
    ("expression", "name", "message"),
    [
        (
            "y if y.sum() > 0 else -y",
            "m.pt2",
            "`return y if y.sum() > 0 else -y`. The code depends",
        ),
        ("torch.stack([row for row in y])", "m.pt2", "holds only for a batch of 5"),
        ("[row for row in y]", "m.pt2", "depends on the batch"),
        ("y + np.random.rand()", "m.pt2", "the file's output differs"),
        ("y if len(x) > 1 else -y", "m.onnx", "for a batch of 1, the file's output differs"),
        ("y if len(x) < 100 else -y", "m.onnx", "for a batch of 100, the file's output differs"),
        ("y if len(x) % 8 else -y", "m.pt2", "the file fails on a batch of 8"),
        ("y + torch.randn_like(y)", "m.onnx", "random in evaluation mode"),
        ("y * float('nan')", "m.pt2", "is NaN"),
    ],
)
def test_a_model_that_would_be_wrong_leaves_the_old_file(cli, returning, expression, name, message):
    returning(expression)
    Path(name).write_text("the old one")
    err = export(cli, name, status=2).err
    assert message in err and len(err.splitlines()) <= 3
    assert Path(name).read_text() == "the old one"
    assert sorted(os.listdir()) == [name, "project", "run"]


def test_noise_stays_noise_in_a_pt2_file(cli, returning):
    returning("y + torch.randn_like(y)")
    export(cli, "model.pt2")
    noise = torch.export.load("model.pt2").module()(torch.zeros(4000, 4)).std(0)
    assert noise.tolist() == pytest.approx([1, 1, 1], abs=0.1)


def test_the_tasks_own_containers_come_back_without_the_data(cli, own):
    own("""
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Inputs:
            words: zoo.Encoding
            pair: tuple
        class Own(zoo.Plain, SupervisedTask):
            config: Config
            def samples(self, split):
                assert not os.path.exists("data is gone")
                return zoo.points(split)
            def collate(self, samples):
                x, y = torch.utils.data.default_collate(samples)
                return Inputs(zoo.Encoding(mask=x > -1), (x, x[:, :1])), y
            def forward(self, model, inputs):
                return model(inputs.words.mask * inputs.pair[0] - inputs.pair[1])
    """)()
    Path("data is gone").touch()
    found = shapes(export(cli, "model.pt2").result["inputs"])
    assert found == {"words_mask": ["batch", 4], "pair_0": ["batch", 4], "pair_1": ["batch", 1]}


def test_inputs_that_are_no_tensors_are_not_taken_for_constants(cli, own):
    own(like("DataclassBatches"))()
    assert "names is a list, scales is a list" in export(cli, "model.pt2", status=2).err


def test_a_task_with_its_own_fit_exports_its_weights_only(cli, own):
    own("""
        class Own(Task):
            config: Config
            def fit(self, run):
                torch.save(nn.Linear(2, 1).state_dict(), run.dir / "mine.pt")
                return {"val/loss": 0}
            def load_model(self, run_dir):
                (model := nn.Linear(2, 1)).load_state_dict(torch.load(run_dir / "mine.pt"))
                return model
    """)()
    assert "no forward() to export" in export(cli, "model.pt2", status=2).err
    export(cli, "model.safetensors")
    (model := nn.Linear(2, 1)).load_state_dict(load_file("model.safetensors"))
    torch.testing.assert_close(model.state_dict(), torch.load("run/mine.pt"), rtol=0, atol=0)


def test_a_file_holds_no_info_no_sample_and_no_path(cli, own):
    private = """
    def load_data(self):
        self.info |= {"patients": ["PATIENT-17"], "classes": ["ILLNESS-3"]}
        return dict.fromkeys(["train", "val"], [(torch.full([4], 0.123456), 0)] * 8)

    def export_notes(self):
        return {"classes": ["a", "b", "c"], "unit": "mm"}
    """
    own(like("Plain", private))()
    secrets = [b"PATIENT-17", b"ILLNESS-3", os.getcwd().encode(), sys.prefix.encode()]
    secrets.append(np.float32(0.123456).tobytes())
    for name in ("m.pt2", "m.onnx", "m.safetensors", "m.pth"):
        about = export(cli, name).result
        assert (about["classes"], about["notes"]) == (["a", "b", "c"], {"unit": "mm"})
    with zipfile.ZipFile("m.pt2") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    contents += [path.read_bytes() for path in [*Path().glob("m.*"), Path("run/example.pt")]]
    assert not [secret for secret in secrets if any(secret in each for each in contents)]


def test_a_blank_example_does_not_hide_a_fault(cli, returning):
    returning("y + x[:, :3] * np.random.rand()")
    blank = {size: torch.zeros(size, 4) for size in (5, 2, 1)}
    torch.save({"format_version": 1, "batches": blank}, "run/example.pt")
    assert "for random inputs, the file's" in export(cli, "model.pt2", status=2).err


def test_a_full_disk_is_named_and_leaves_nothing(cli, returning):
    returning("y")
    script = cli.project / "export.py"
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))\n"
    script.write_text(limit + script.read_text())
    err = export(cli, "model.pt2", status=1).err
    assert "Cannot write model.pt2: File too large" in err
    assert sorted(os.listdir()) == ["project", "run"]
