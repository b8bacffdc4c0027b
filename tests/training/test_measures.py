"""What `measure_batch`, `summarize` and `score` get and give."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from conformance import plain_loop, zoo
from harness import assert_refused_before_training, history, like, record, table, weights

RUN = Path("run")
OBJECTS = """
    splittable = {splittable}

    def samples(self, split):
        rows = [((x, n), y) for n, (x, y) in enumerate(zoo.points(split))]
        if {is_stream} and split == "val":
            methods = {{"__iter__": lambda _: iter(rows)}}
            return type("Stream", (torch.utils.data.IterableDataset,), methods)()
        return rows

    def forward(self, model, inputs):
        return model(inputs[0])

    def measure_batch(self, model, inputs, targets):
        x, numbers = inputs
        hidden = model[0](x)  # No wrapper would allow this.
        pairs = zip(numbers.tolist(), hidden)
        found = [{{"name": f"sample {{n}}", "boxes": h[: n % 4]}} for n, h in pairs]
        return {{"found": found, "number": numbers.numpy()}}

    def summarize(self, values):
        seen = [[each["name"], len(each["boxes"])] for each in values["found"]]
        if len(seen) > 2:
            text = __import__("json").dumps([seen, values["number"].tolist()])
            open(f"seen-{{os.environ.get('RANK', 0)}}.json", "w").write(text)
        return {{"count": len(seen)}}
"""


@pytest.mark.parametrize(
    ("devices", "splittable", "is_stream"),
    [(1, None, False), (3, None, False), (2, True, False), (2, None, True)],
)
def test_summarize_gets_each_sample_once_and_in_order(own, devices, splittable, is_stream):
    train = own(like("Plain", OBJECTS.format(splittable=splittable, is_stream=is_stream)))
    done = train(f"hardware.devices={devices}", "loader.eval_batch_size=4", "train.epochs=1")
    expected = [[[f"sample {n}", n % 4] for n in range(21)], list(range(21))]
    assert [json.loads(p.read_text()) for p in Path().glob("seen-*")] == [expected] * devices
    assert done.result["metrics"]["val/count"] == 21 and done.result["metrics"]["val/loss"] > 0


def test_objects_without_summarize_are_refused(own):
    texts = "def measure(self, outputs, targets): return {'text': ['a'] * len(targets)}"
    assert_refused_before_training(own(like("Plain", texts))(status=2), "Define summarize()")


def test_score_joins_the_metrics_of_the_data_sets(own):
    both = """
        def load_data(self):
            return super().load_data() | {"test": zoo.points("train")}

        def score(self, model, split):
            return {f"{each}/size": model[0].weight.norm().item() for each in ("val", "test")}
    """
    metrics = own(like("Plain", both))("select={metric: val/size, mode: max}").result["metrics"]
    size = weights(RUN, "best.pt")["0.weight"].norm().item()
    assert metrics["val/size"] == metrics["test/size"] == pytest.approx(size)
    assert {"val/loss", "val/accuracy", "test/loss", "test/accuracy"} < metrics.keys()


def first_loss(dtype=None):
    plain_loop.seed("model")
    model, (x, y) = zoo.mlp(), torch.utils.data.default_collate(zoo.points("val"))
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        return cross_entropy(model(x), y).item()


@pytest.mark.parametrize("devices", [1, 2])
def test_no_epochs_score_the_untouched_model_even_if_all_is_frozen(own, cli, devices):
    train = own(like("Plain", "def build_model(self): return zoo.mlp().requires_grad_(False)"))
    metrics = train("train.epochs=0", f"hardware.devices={devices}").result["metrics"]
    assert metrics["val/loss"] == pytest.approx(first_loss())
    assert history(RUN) == [{"step": 0, "epoch": 0} | metrics]
    assert cli.run("evaluate.py", RUN, "--split", "val").result == pytest.approx(metrics)
    assert "val/loss" in cli.run("compare.py", RUN).out


def test_a_run_of_no_epochs_can_be_extended_to_the_run_that_it_would_have_been(cli, reference):
    cli.train("toy", RUN, "train.epochs=0")
    cli.run("train.py", "--resume", RUN, "train.epochs=4")
    assert history(RUN) == history(reference) and record(RUN)["exact"] is True


def test_eval_precision_is_autocast_and_gives_float32_values(own, cli):
    in_numpy = """
        def measure(self, outputs, targets): return {"first": outputs.numpy()[:, 0]}
        def read_inputs(self, inputs): return [("a", torch.ones(4))]
        def describe(self, output): return {"first": output.numpy()[0]}
    """
    keys = ["train.epochs=0", "hardware.eval_precision=bf16", "loader.eval_batch_size=21"]
    loss = own(like("Plain", in_numpy))(*keys).result["metrics"]["val/loss"]
    assert loss == pytest.approx(first_loss(torch.bfloat16), rel=1e-6) != first_loss()
    first = float(table(cli.run("predict.py", RUN, "a"))[0]["first"])
    assert torch.tensor(first).bfloat16().item() == pytest.approx(first, rel=1e-6)
