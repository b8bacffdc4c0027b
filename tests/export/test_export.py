"""export.py on the shipped tasks, on sweeps, and on the release's folders."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from sklearn.datasets import load_digits

from harness import TEMPLATE, contents, results, table, weights

# It knows the file and nothing else: the Pillow calls are those that the description spells out.
OUTSIDE = """
import json, re, sys
from pathlib import Path
import numpy as np, onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model.onnx")
about = json.loads(session.get_modelmeta().custom_metadata_map["description"])
(form,) = about["inputs"]
steps = "\\n".join(about["notes"]["inputs"])
calls = re.findall(r": ((?:image|ImageOps)\\..*\\))\\.$", steps, re.M)
files, images = sorted(Path(sys.argv[1]).rglob("*.*")), []
for file in files:
    image = Image.open(file)
    for call in calls:
        image = result if isinstance(result := eval(call), Image.Image) else image
    images.append(np.atleast_3d(image).transpose(2, 0, 1).astype(form["dtype"]))
(scores,) = session.run(None, {form["name"]: np.stack(images)})
chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
assert not {"torch", "engine", "tasks"} & sys.modules.keys()
rows = zip(files, chances)
print(json.dumps({str(f): [about["classes"][c.argmax()], float(c.max())] for f, c in rows}))
"""


def outside(code, *arguments):
    command = [sys.executable, "-I", "-c", code, *arguments]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output(command, env=environment, text=True)


def write_digits(folder, rows):
    """Coloured and oblong, and every other one a JPEG that lies on its side."""
    digits, sideways = load_digits(), Image.Exif()
    sideways[0x0112] = 6
    for row in rows:
        grey = digits.images[row] * 15
        image = Image.fromarray(np.dstack([grey, grey / 2, 255 - grey]).astype("u1"))
        image = image.resize((90, 72), Image.Resampling.BICUBIC)
        (place := folder / f"数字{digits.target[row]}").mkdir(parents=True, exist_ok=True)
        if row % 2:
            image.rotate(90, expand=True).save(place / f"{row}.jpg", exif=sideways)
        else:
            image.save(place / f"{row}.png")


def test_onnxruntime_alone_labels_the_test_images_as_predict_does(cli):
    write_digits(Path("photos/train"), range(400))
    write_digits(Path("photos/test"), range(400, 500))
    data = ["data.name=folder", "data.path=photos", "data.size=16", "data.cache=false"]
    cli.train("image", "run", *data, "train.epochs=4", "loader.batch_size=16")
    Path("photos/test").rename("new")
    shutil.rmtree("photos")
    assert "Warning" not in cli.run("export.py", "run", "-o", "model.onnx").err
    assert sorted(os.listdir()) == ["model.onnx", "new", "run"]
    assert str(cli.project).encode() not in Path("model.onnx").read_bytes()

    expected = table(cli.run("predict.py", "run", "new"))
    found = json.loads(outside(OUTSIDE, "new"))
    assert len(found) == 100 and len({label for label, _ in found.values()}) == 10
    assert found == {
        row["input"]: [row["prediction"], pytest.approx(float(row["probability"]), abs=1e-5)]
        for row in expected
    }

    row = next(row for row in expected if row["input"].endswith(".png"))
    shutil.copy(row["input"], "picture.png")
    (code,) = re.findall(r"```python\n(.*?)```", (TEMPLATE / "docs/export.md").read_text(), re.S)
    assert outside(code) == f"{row['prediction']}\n"


def test_a_sweep_gives_its_winners_weights(cli, released):
    sweep = shutil.copytree(released / "runs/tpe", Path("sweep"))
    done = [row for row in results(sweep) if row["status"] == "completed"]
    best = min(done, key=lambda row: float(row["val/loss"]))
    cli.run("export.py", sweep, "-o", "model.pth")
    expected = weights(sweep / "trials" / best["trial"], "best.pt")
    torch.testing.assert_close(torch.load("model.pth"), expected, rtol=0, atol=0)


def test_the_releases_image_run_exports_under_the_releases_own_task(cli, released):
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    shutil.rmtree(cli.project / "tasks/image")
    shutil.copytree(released / "tasks/image", cli.project / "tasks/image")
    run = shutil.copytree(released / "runs/image-finished", Path("run"))
    before = contents(run)
    about = cli.run("export.py", run, "-o", "model.pt2").result
    assert about["inputs"] == [{"name": "input", "dtype": "uint8", "shape": ["batch", 1, 8, 8]}]
    assert contents(run) == before

    pixels = (load_digits().images[0] * 15).astype("u1")
    Image.fromarray(pixels).save("digit.png")
    (row,) = table(cli.run("predict.py", run, "digit.png"))
    scores = torch.export.load("model.pt2").module()(torch.tensor(pixels)[None, None])[0]
    assert str(scores.argmax().item()) == row["prediction"]
    assert scores.softmax(0).max().item() == pytest.approx(float(row["probability"]), abs=1e-5)


def test_without_an_example_or_the_data_it_asks_for_an_input(cli):
    write_digits(Path("photos"), range(100))
    cli.train(
        "image", "run", "data.name=folder", "data.path=photos", "data.size=8", "train.epochs=1"
    )
    Path("run/example.pt").unlink()
    Path("photos").rename("moved")
    assert "DIR INPUT -o FILE" in cli.run("export.py", "run", "-o", "model.pt2", status=2).err
    about = cli.run("export.py", "run", "moved/数字0/0.png", "-o", "model.pt2").result
    assert about["inputs"][0]["shape"] == ["batch", 3, 8, 8]


def test_a_whole_graph_is_refused_as_a_program_and_exports_its_weights(cli):
    cli.train("graph", run := Path("run"), "train.epochs=1")
    err = cli.run("export.py", run, "-o", "model.pt2", status=2).err
    assert "one whole graph" in err and ".safetensors" in err
    cli.run("export.py", run, "-o", "model.safetensors")
    with safe_open("model.safetensors", "pt") as file:
        assert set(file.keys()) == set(weights(run, "best.pt"))
        assert json.loads(file.metadata()["description"])["task"] == "graph"


@pytest.mark.parametrize(
    ("folder", "output", "message"),
    [
        ("tabular-finished", "model.pth", "model.txt for lightgbm.Booster"),
        ("for_each", "model.pth", "Give a run from its best.csv"),
        ("starter-finished", "best.pt", "must end in one of .onnx, .pt2, .safetensors, .pth"),
        ("starter-finished", "nowhere/model.pth", "the folder nowhere does not exist"),
        ("missing", "model.pth", "is not a run folder"),
    ],
)
def test_a_refusal_says_what_to_do(cli, released, folder, output, message):
    err = cli.run("export.py", released / "runs" / folder, "-o", output, status=2).err
    assert message in err and "Traceback" not in err and not os.listdir()


def test_an_outside_program_is_refused(cli):
    Path("main.py").write_text("print('loss: 1')")
    script = {"command": [sys.executable, "main.py"], "metrics": {"val/loss": r"loss: (\d)"}}
    Path("script.yaml").write_text(json.dumps({"task": "script", "script": script}))
    cli.run("train.py", "-c", "script.yaml", "--run-dir", "run")
    assert "the program's own code" in cli.run("export.py", "run", "-o", "m.pth", status=2).err


def test_only_onnx_needs_the_extra(cli, reference):
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    script = cli.project / "export.py"
    hide = "import sys; sys.modules.update(onnx=None, onnxruntime=None, onnxscript=None)\n"
    script.write_text(hide + script.read_text())
    err = cli.run("export.py", reference, "-o", "model.onnx", status=2).err
    assert 'needs onnx. Install it with: pip install -e ".[export]"' in err
    cli.run("export.py", reference, "-o", "model.pt2")


def test_usage_reporting_is_off_before_onnxruntime_starts(cli, reference):
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    stand_in = "import os; os._exit(40 + int(os.environ['ORT_DISABLE_TELEMETRY']))"
    (cli.project / "onnxruntime.py").write_text(stand_in)
    cli.run("export.py", reference, "-o", "model.onnx", ORT_DISABLE_TELEMETRY=0, status=41)
