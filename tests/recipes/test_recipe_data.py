"""What the recipes make of people's files, and of none."""

import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from engine import InputError
from engine.task.discovery import new_task
from harness import config_of

pytestmark = pytest.mark.usefixtures("data_cache")

TEXTS = pd.DataFrame({"text": [f"review, number {n}" for n in range(40)], "label": [0, 1] * 20})
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 784)) * (np.arange(784) % 783 > 0)


def task_of(name, *keys):
    return new_task(config_of(f"../recipes/{name}", *keys))


def load(name, *keys):
    return task_of(name, *keys).load_data()


@pytest.mark.parametrize(
    "name",
    ["finetune", "gan", "graph_classification", "language_model", "link_prediction"]
    + ["text_classifier", "vae"],
)
def test_each_recipe_has_data_of_its_own(name):
    splits = load(name)
    assert len(splits["train"]) > 50 and all(each[0] is not None for each in splits.values())


UNLABELLED = pd.DataFrame({"text": ["a", ""], "label": [np.nan, 1]})
FORMS = {
    "semicolons.csv": lambda path: TEXTS.to_csv(path, sep=";", index=False),
    "title.csv": lambda path: Path(path).write_text("Reviews\n" + TEXTS.to_csv(index=False)),
    "utf16.csv": lambda path: TEXTS.to_csv(path, encoding="utf-16"),
    "floats.csv": lambda path: pd.concat([TEXTS, UNLABELLED]).to_csv(path, na_rep="NA"),
    "t.jsonl": lambda path: TEXTS.to_json(path, orient="records", lines=True),
    "t.parquet": TEXTS.to_parquet,
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_a_table_gives_the_same_texts(name):
    FORMS[name](name)
    samples = sum(load("text_classifier", f"data.path={name}").values(), [])
    assert sorted(samples) == sorted(TEXTS.itertuples(index=False))


def test_copies_and_subjects_of_texts_stay_on_one_side():
    frame = pd.concat([TEXTS, TEXTS.assign(text=TEXTS.text.str.upper())])
    frame.assign(user_id=frame.index // 4).to_csv("t.csv", index=False)
    with pytest.raises(InputError, match="data.subject=user_id"):
        load("text_classifier", "data.path=t.csv")
    for key, size in (("data.split=random", 1), ("data.subject=user_id", 4)):
        splits = load("text_classifier", "data.path=t.csv", key).values()
        seen = [{int(text.split()[-1]) // size for text, _ in each} for each in splits]
        assert len(seen) == 3 and sum(map(len, seen)) == 40 // size


@pytest.mark.parametrize(("distinct", "times", "seen"), [(2, 20, 6), (20, 3, 20), (40, 20, 40)])
def test_only_a_few_texts_that_repeat_often_are_categories(distinct, times, seen):
    pd.concat([TEXTS[:distinct]] * times).to_csv("t.csv", index=False)
    splits = load("text_classifier", "data.path=t.csv").values()
    assert sum(map(len, splits)) == distinct * times
    assert sum(len(set(each)) for each in splits) == seen


def test_a_tables_own_split_of_texts_is_used():
    TEXTS.assign(split=["train"] * 30 + ["test"] * 10).to_csv("t.csv")
    splits = load("text_classifier", "data.path=t.csv")
    assert [text for text, _ in splits["test"]] == TEXTS.text[30:].tolist() and splits["val"]


def test_a_model_that_is_stored_in_bfloat16_trains_in_float32():
    from transformers import BertConfig, BertModel

    size = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    BertModel(size).bfloat16().save_pretrained("tiny")
    task = task_of("text_classifier", "model.name=tiny")
    task.load_data()
    assert {each.dtype for each in task.build_model().parameters()} == {torch.float32}


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("place", [0, 784])
def test_a_label_at_either_end_is_no_pixel(header, place):
    frame = pd.DataFrame(PIXELS).add_prefix("pixel")
    frame.insert(place, "label", np.arange(20) % 10)
    frame.to_csv("t.csv", index=False, header=header, sep=";")
    images = load("gan", "data.path=t.csv")["train"].tensors[0]
    np.testing.assert_allclose(images.flatten(1), PIXELS / 255, rtol=1e-6)


def test_copies_of_an_image_are_not_on_two_sides():
    np.savetxt("t.csv", np.tile(PIXELS, (3, 1)), "%d", ",")
    assert sum(map(len, load("vae", "data.path=t.csv").values())) == 20
    for n, row in enumerate(np.tile(PIXELS, (3, 1))):
        Path(f"photos/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.reshape(28, 28).astype(np.uint8)).save(f"photos/{n % 2}/{n}.png")
    splits = load("finetune", "data.path=photos").values()
    files = [[Path(each.dataset.samples[row][0]) for row in each.indices] for each in splits]
    assert [len({int(file.stem) % 20 for file in each}) for each in files] == [16, 2, 2]


def test_folders_for_train_and_test_are_the_split():
    for n in range(30):
        (folder := Path("photos", "test" if n < 6 else "train", str(n % 2))).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (8, 8), n).save(folder / f"{n}.png")
    shutil.copy("photos/test/0/0.png", "photos/train/0/copy.png")
    splits = load("finetune", "data.path=photos")
    tested = [splits["test"].dataset.samples[row] for row in splits["test"].indices]
    assert sorted((int(Path(f).stem), label) for f, label in tested) == [
        (n, n % 2) for n in range(6)
    ]
    assert len(splits["train"]) + len(splits["val"]) == 24


def test_a_renumbered_graph_is_a_copy(monkeypatch):
    from recipes import graph_classification as recipe

    graphs = recipe.made_up_graphs()
    for number, graph in enumerate(graphs):
        graph.number = number
    renumbered = [graph.clone() for graph in graphs]
    for graph in renumbered:
        graph.edge_index = torch.randperm(12)[graph.edge_index]
    monkeypatch.setattr(recipe, "made_up_graphs", lambda: graphs + renumbered)
    seen = [{graph.number for graph in each} for each in load("graph_classification").values()]
    assert sum(map(len, seen)) == 200 and min(map(len, seen)) >= 18


def write_images(*names):
    for number, name in enumerate(names):
        (path := Path("photos", name)).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(path, "PNG")


CATS_AND_DOGS = [f"{kind}/{n}.png" for kind in ("cat", "dog") for n in range(15)]


@pytest.mark.parametrize(
    ("start", "others"),
    [
        ("train/", []),
        ("train/", ["test/1.png", "samples/2.png"]),
        ("", ["cat/._0.png", ".ipynb_checkpoints/0.png", "cat/.ipynb_checkpoints/0.png"]),
    ],
)
def test_only_the_folders_of_classes_are_classes(start, others):
    write_images(*(start + name for name in CATS_AND_DOGS), *others)
    task = task_of("finetune", "data.path=photos")
    assert sum(map(len, task.load_data().values())) == 30 and task.info["classes"] == ["cat", "dog"]


def test_a_class_may_be_called_train_but_not_be_the_only_one():
    write_images(*(f"train/steam/{n}.png" for n in range(15)))
    with pytest.raises(InputError, match="two or more classes"):
        load("finetune", "data.path=photos")
    write_images(*CATS_AND_DOGS)
    (task := task_of("finetune", "data.path=photos")).load_data()
    assert task.info["classes"] == ["cat", "dog", "train"]


def test_a_class_without_a_readable_image_is_named():
    write_images(*CATS_AND_DOGS, "bird/0.heic")
    with pytest.raises(InputError, match="bird holds no image"):
        load("finetune", "data.path=photos")


def test_an_image_of_16_bits_is_not_clipped_to_white():
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save("x.png")
    with pytest.raises(InputError, match="more than 8 bits"):
        list(task_of("finetune").read_inputs(["x.png"]))


def test_a_vision_transformer_takes_another_size(monkeypatch):
    import timm

    create = timm.create_model  # The weights are not needed for this.
    monkeypatch.setattr(timm, "create_model", lambda n, pretrained, **more: create(n, **more))
    task = task_of("finetune", "model.name=vit_tiny_patch16_224", "data.size=32")
    task.info["classes"] = ["cat", "dog"]
    assert task.build_model()(torch.zeros(1, 3, 32, 32)).shape == (1, 2)


@pytest.mark.parametrize("name", ["finetune", "graph_classification", "text_classifier", "vae"])
def test_the_split_follows_data_seed(name):
    def held_out(*keys):
        val = load(name, *keys)["val"]
        if name == "graph_classification":
            return [graph.edge_index.tolist() for graph in val]
        return list(getattr(val, "indices", val))

    def seeded(*keys):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)  # for the made-up data
        return held_out(*keys)

    assert (
        seeded() == seeded("seed=1") != seeded("data_seed=1") == seeded("data_seed=null", "seed=1")
    )


def test_a_tables_own_split_of_pixels_is_used():
    frame = pd.DataFrame(PIXELS).add_prefix("pixel")
    frame.assign(split=["train"] * 10 + ["val", "test"] * 5).to_csv("t.csv", index=False)
    rows = {name: list(each.indices) for name, each in load("vae", "data.path=t.csv").items()}
    assert rows == {"train": [*range(10)], "val": [*range(10, 20, 2)], "test": [*range(11, 20, 2)]}
    assert len(load("gan", "data.path=t.csv")["train"]) == 10


@pytest.mark.parametrize("stored", [["NEGATIVE", "POSITIVE"], ["a", "b", "c"]])
def test_a_model_with_a_head_gets_the_datas_classes(stored):
    from transformers import BertConfig, BertForSequenceClassification

    size = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(**size, id2label=dict(enumerate(stored)))
    BertForSequenceClassification(config).save_pretrained("tiny")
    task = task_of("text_classifier", "model.name=tiny")
    task.load_data()
    model = task.build_model()
    assert model.config.id2label == {0: "bad", 1: "good"} and model.classifier.out_features == 2


def test_the_texts_to_classify_may_be_in_a_table():
    TEXTS[:2].to_csv("new.csv", index=False)
    read = task_of("text_classifier").read_inputs(["new.csv", "see new.csv"])
    assert [text for _, text in read] == [*TEXTS.text[:2], "see new.csv"]


def test_the_first_rules_take_the_images_that_they_took():
    write_images(*CATS_AND_DOGS, ".hidden/0.png")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save("photos/cat/deep.png")
    task = task_of("finetune", "data={path: photos, rules: 1, size: 8}")
    assert len([sample for each in task.load_data().values() for sample in each]) == 32
    assert task.info["classes"] == [".hidden", "cat", "dog"]
