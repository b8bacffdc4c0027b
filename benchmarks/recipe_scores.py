"""The recipes' scores on the data in REAL_DATA. KEEP names a folder for the last sample images."""

import csv
import json
import os
import random
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.svm import SVC

from comparison import show
from scratch import PEERS, harness, in_project, parse_arguments, timed

DATA = Path(os.environ["REAL_DATA"]).absolute()
DIGITS, PLAYS = DATA / "mnist_5k.csv.gz", DATA / "tinyshakespeare.txt"
SEEDS = ["seed=0", "seed=1", "seed=2"]


def train(recipe: str, data: Path | str, *keys: str) -> dict[str, float]:
    shutil.rmtree("run", ignore_errors=True)
    arguments = ["-c", f"recipes/{recipe}.yaml", f"data.path={data}", *keys]
    seconds = timed("train.py", "--run-dir", "run", *arguments)
    metrics: dict[str, float] = harness.record(Path("run"))["metrics"]
    shown = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    print(f"{recipe} {' '.join(keys)}: {shown}  in {seconds:.0f} s", flush=True)
    if keep := os.environ.get("KEEP"):
        for path in sorted(Path("run").glob("media/*")):
            shutil.copy(path, Path(keep, f"{recipe}-{path.name.partition('-')[2]}"))
    return metrics


def swept(recipe: str, data: Path, space: str, metric: str) -> None:
    timed(
        "sweep.py",
        "-c",
        f"recipes/{recipe}.yaml",
        "--sweep-dir",
        recipe,
        f"data.path={data}",
        space,
    )
    scores = [float(row[metric]) for row in harness.results(Path(recipe))]
    print(f"{recipe} {space}: {metric} {statistics.fmean(scores):.4f}, from", sorted(scores))


def language_model() -> None:
    for seed in SEEDS:
        train("language_model", PLAYS, seed)


def language_step() -> None:
    """The mean of 200 steps of each side, after 20 that warm up."""
    shutil.copy(PEERS / "language_loop.py", "tasks/in_turn.py")
    figures: dict[str, list[float]] = {"ours": [], "a plain loop": []}
    for _ in range(3):
        train("language_model", PLAYS, "task=in_turn", "train={steps_per_epoch: 221, epochs: 1}")
        spans = 1e3 * np.diff(json.loads(Path("times.json").read_text()))[41:]
        figures["ours"].append(spans[::2].mean())
        figures["a plain loop"].append(spans[1::2].mean())
    show("A step of the language model (ms)", figures, targets={"a plain loop": 1})


def link_prediction() -> None:
    swept("link_prediction", DATA / "Cora", "seed=range(5)", "test/auc")


def graph_classification() -> None:
    swept("graph_classification", DATA / "MUTAG", "data.fold=range(10)", "test/accuracy")


def finetune() -> None:
    """Five of the ten digits keep only a fifth of their images."""
    harness.write_mnist_pngs(Path("digits"))
    for folder in sorted(Path("digits").iterdir())[:5]:
        for path in sorted(folder.iterdir())[100:]:
            path.unlink()
    for seed in SEEDS:
        train("finetune", "digits", "data.size=64", seed)


def text_classifier() -> None:
    """Which of four characters, from four plays, has this speech?"""
    speeches: dict[str, list[str]] = {
        k: [] for k in ["ROMEO", "GLOUCESTER", "MENENIUS", "PETRUCHIO"]
    }
    for speaker, speech in re.findall(r"(?m)^([A-Z]+):\n((?:.+\n)+)", PLAYS.read_text()):
        speeches.get(speaker, []).append(speech)
    count = min(map(len, speeches.values()))
    rows = [
        (text, k) for k, each in speeches.items() for text in random.Random(0).sample(each, count)
    ]
    with open("speeches.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    print(f"{count} speeches of each")
    for seed in SEEDS:
        train("text_classifier", "speeches.csv", "data.max_tokens=64", seed)


def vae() -> None:
    for seed in SEEDS:
        train("vae", DIGITS, seed)


def gan() -> None:
    """A classifier of the real digits tells whether the generator has lost some of them."""
    from recipes.gan import Model, Networks

    real = np.loadtxt(DIGITS, delimiter=",")
    classifier = SVC().fit(real[:, :-1] / 255, real[:, -1].astype(int))
    model: Any = Networks(Model()).eval()
    for seed in SEEDS:
        train("gan", DIGITS, seed)
        model.load_state_dict(torch.load("run/best.pt")["model"])
        torch.manual_seed(0)
        digits = classifier.predict(model(torch.zeros(2000)).detach().flatten(1).numpy())
        print("  each digit's share of 2,000 samples:", np.bincount(digits, minlength=10) / 2000)


def beside_the_untouched_model(recipe: str) -> None:
    """Train on the data that the recipe makes."""
    for key in ["train.epochs=0", *SEEDS]:
        train(recipe, "null", key)


def lora() -> None:
    beside_the_untouched_model("lora")


def seq2seq() -> None:
    beside_the_untouched_model("seq2seq")


def detection() -> None:
    beside_the_untouched_model("detection")


parts = [language_model, language_step, link_prediction, graph_classification, finetune]
args = parse_arguments(__doc__, *parts, text_classifier, vae, gan, lora, seq2seq, detection)
with in_project():
    sys.path.insert(0, os.getcwd())
    for part in args.parts:
        part()
