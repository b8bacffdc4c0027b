"""Each recipe takes a few steps on generated data, and resumes exactly after a kill."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import TEMPLATE, assert_same_run, history, real_data, record, table

RUN = Path("run")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # a quarter of the recipe's DistilBERT


def require_hub(model):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(model, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the Hugging Face hub is out of reach: {error!r:.200}")


def pixels():
    np.savetxt("data", np.random.default_rng(0).integers(0, 256, (60, 785)), "%d", ",")


def text():
    Path("data").write_text("".join(random.Random(0).choices("ab é\n", k=2000)), encoding="utf-8")
    return ["model={layers: 2, width: 32}"]


def images():
    require_hub("timm/resnet18.a1_in1k")
    for number in range(30):
        (folder := Path("data", "dark" if number % 3 else "light")).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (40, 32), 30 + number if number % 3 else 200).save(folder / f"{number}.png")
    return ["data.size=32", "optim.groups.backbone.frozen_epochs=1"]


def texts():
    require_hub(ENCODER)
    rows = [
        f'"{"so " * (n % 4)}{word}, truly",{word}' for n, word in enumerate(["good", "bad"] * 20)
    ]
    Path("data").write_text("\r\n".join(["text,label", *rows]), encoding="utf-8-sig")
    return [f"model.name={ENCODER}", "optim.groups={words: {match: '*.embeddings', frozen: true}}"]


def molecules():
    """Twenty paths of three nodes, in the TU layout."""
    Path("data").mkdir()
    pairs = [(3 * n + a, 3 * n + b) for n in range(20) for a, b in [(1, 2), (2, 1), (2, 3), (3, 2)]]
    np.savetxt("data/X_A.txt", pairs, "%d", ", ")
    np.savetxt("data/X_graph_indicator.txt", np.repeat(range(1, 21), 3), "%d")
    np.savetxt("data/X_graph_labels.txt", [-1, 1] * 10, "%d")


def cora():
    Path("data").symlink_to(real_data("Cora"))


# For each recipe: what makes its data and returns further keys, and an input for predict.py.
RECIPES = {
    "finetune": (images, "data/light/0.png"),
    "gan": (pixels, None),
    "graph_classification": (molecules, None),
    "language_model": (text, "ab"),
    "link_prediction": (cora, None),
    "text_classifier": (texts, "so good"),
    "vae": (pixels, None),
}
SLOW_IMPORTS = {
    "finetune": ["timm"],
    "text_classifier": ["transformers:BertForSequenceClassification", "transformers:AutoTokenizer"],
}


@pytest.fixture(autouse=True)
def shared_downloads(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "huggingface"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def test_every_recipe_is_tested_and_states_its_result():
    files = {path.stem: path.read_text() for path in TEMPLATE.glob("recipes/[!_]*.py")}
    assert files.keys() - {"detection", "lora", "seq2seq"} == RECIPES.keys()
    assert all(any(map(str.isdigit, code.split("Result: ")[1][:200])) for code in files.values())


@pytest.mark.parametrize("name", RECIPES)
def test_a_few_steps_with_a_kill_and_a_resume(cli, name):
    make_data, example = RECIPES[name]
    keys = ["-c", cli.project / "recipes" / f"{name}.yaml", "data.path=data", *(make_data() or [])]
    keys += ["train={steps_per_epoch: 4, epochs: 2}", "hardware={device: cpu, threads: 1}"]
    keys += ["loader={batch_size: 6, eval_batch_size: 600, num_workers: 0}"]
    cli.preload(*SLOW_IMPORTS.get(name, []))
    cli.run("train.py", *keys, "--run-dir", "unbroken")
    running = cli.start("train.py", *keys, "--run-dir", RUN, HOLD_AT_SAVE=2).until_held()
    os.kill(running.pid, signal.SIGKILL)
    running.wait(-9)
    resumed = cli.run("train.py", "--resume", RUN)
    assert "Continuing after step" in resumed.err and record(RUN)["exact"] is True
    assert_same_run(RUN, Path("unbroken"))
    assert history(RUN)[-1]["step"] == 8
    if example:
        assert table(cli.run("predict.py", RUN, example))[0]["input"] == example


@pytest.mark.parametrize(
    "name", ["gan", "graph_classification", "language_model", "link_prediction"]
)
def test_missing_data_is_named(cli, name):
    done = cli.run(
        "train.py", "-c", cli.project / "recipes" / f"{name}.yaml", "data.path=none", status=2
    )
    assert "data.path" in done.err and "Traceback" not in done.err


def test_a_missing_package_is_named(cli, own):
    train = own("import sys\nsys.modules['timm'] = None\nimport timm")
    assert "needs: pip install timm" in train(status=2).err
