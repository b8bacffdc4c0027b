"""Backbones with their preprocessing, folds, the loss's options and the metrics."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from PIL import Image
from sklearn.metrics import confusion_matrix, f1_score
from sklearn.utils.class_weight import compute_class_weight
from torch.nn.functional import cross_entropy

from engine import InputError
from harness import assert_same_run, config_of, record, table, weights
from tasks.image import models
from tasks.image.metrics import macro_f1
from tasks.image.task import ImageTask

pytestmark = pytest.mark.usefixtures("data_cache")
FOLDER, RUN = "data={name: folder, path: photos}", Path("run")
COUNTS = {"=a": 30, "b": 15, "c": 7}


def write(root="photos", counts=COUNTS, shape=(12, 16)):
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray(rng.integers(0, 255, (*shape, 3), dtype=np.uint8))
            image.save(Path(root, name, f"{index}.png"))


def loaded(*keys):
    task = ImageTask(config_of("image", FOLDER, *keys))
    return task, task.load_data()


def model_inputs(name):
    """A photo, and what a pretrained model gets of it in training and in prediction."""
    write(counts={"a": 2, "b": 2}, shape=(150, 210))
    task, splits = loaded(f"model={{name: {name}, pretrained: true}}")
    path = f"photos/{splits['val'].files[0][0]}"
    ((_, predicted),) = task.read_inputs([path])
    batch = torch.stack([splits["val"][0][0], predicted])
    return Image.open(path), task.forward(torch.nn.Identity(), batch)


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "vit_tiny_patch16_224",
        "convnext_tiny.fb_in22k_ft_in1k_384",
        "vit_base_patch32_clip_224.openai",
    ],
)
def test_a_timm_model_gets_what_timm_gives_it(name):
    image, ours = model_inputs(f"timm/{name}")
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    torch.testing.assert_close(ours, timm.data.create_transform(**config)(image).expand_as(ours))


@pytest.mark.parametrize(
    "name", ["resnet50", "swin_t", "efficientnet_v2_l", "googlenet", "inception_v3"]
)
def test_a_torchvision_model_gets_what_torchvision_gives_it(name):
    image, ours = model_inputs(name)
    theirs = torchvision.models.get_model_weights(name).DEFAULT.transforms()(image)[None]
    if name in ("googlenet", "inception_v3"):  # with weights, they turn this on
        with torch.device("meta"):
            model = torchvision.models.get_model(name, transform_input=True, init_weights=False)
        theirs = model._transform_input(theirs)
    torch.testing.assert_close(ours, theirs.expand_as(ours))


def test_timms_weights_are_loaded_for_training_only(monkeypatch):
    try:
        published = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    write()
    task, _ = loaded("model={name: timm/resnet18.a1_in1k, pretrained: true}")
    *body, _, head = task.build_model().state_dict().items()
    assert all(value.equal(published[key]) for key, value in body) and head[1].shape == (3,)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.getcwd())
    with pytest.raises(InputError, match="Cannot download the weights of timm/resnet18.a1_in1k"):
        task.build_model()
    opened = ImageTask(task.config)
    opened.info = task.info
    assert opened.build_model().fc.out_features == 3


@pytest.mark.parametrize("keys", [["timm/test_resnet"], ["timm/test_vit", "data.size=32"]])
def test_an_untrained_timm_model_takes_small_grey_images(keys):
    task = ImageTask(config_of("image", f"model.name={keys[0]}", *keys[1:]))
    images = task.load_data()["val"].dataset.tensors[0][:2]
    assert task.forward(task.build_model(), images).shape == (2, 10)
    assert task.info["input_side"] == 32


def test_a_vit_keeps_its_position_embedding_at_another_size(monkeypatch):
    """The stored embedding rises evenly across the image, so the resized one must too."""
    ramp = torch.cat([torch.tensor([7.0]), torch.linspace(0, 1, 7).repeat(7)])
    stored = {"encoder.pos_embedding": ramp[None, :, None].repeat(1, 1, 768)}
    monkeypatch.setattr(models, "_torchvision_weights", lambda name: stored)
    found = models.torchvision_model("vit_b_32", 96, 3, True).encoder.pos_embedding[0, :, 0]
    assert found.tolist() == pytest.approx([7, *[0, 0.5, 1] * 3], abs=1e-5)


def test_a_timm_name_without_its_prefix_gets_a_hint():
    with pytest.raises(InputError, match=r"Did you mean timm/resnet18.a1_in1k\?"):
        config_of("image", "model.name=resnet18.a1_in1k")


def test_folds_validate_each_image_once_and_share_the_test_set():
    write()
    folds = [loaded("data.folds=4", f"data.fold={fold}")[1] for fold in range(4)]
    everything = sorted(folds[0]["train"].files + folds[0]["val"].files)
    assert sorted(file for fold in folds for file in fold["val"].files) == everything
    for fold in folds:
        assert sorted(fold["train"].files + fold["val"].files) == everything
        assert fold["test"].files == folds[0]["test"].files
        share = np.bincount([n for _, n in everything]) / 4
        assert abs(np.bincount([n for _, n in fold["val"].files]) - share).max() < 1
    assert not {*everything} & {*folds[0]["test"].files} and len(everything) == 46
    for keys in (["data.fold=1"], ["data.folds=4", "data.fold=4"]):
        with pytest.raises(InputError, match="needs more data.folds"):
            loaded(*keys)


@pytest.mark.parametrize("given", ["balanced", "{c: 5, b: 0.5}"])
def test_smoothing_and_class_weights_give_torchs_loss(given):
    write()
    task, splits = loaded("loss.label_smoothing=0.2", f"loss.class_weights={given}")
    images, labels = task.collate(list(splits["train"]))
    kind = given if given == "balanced" else {0: 1, 1: 0.5, 2: 5}
    weight = torch.tensor(compute_class_weight(kind, classes=np.arange(3), y=labels.numpy()))
    outputs = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(0))
    expected = cross_entropy(outputs, labels, weight.float(), label_smoothing=0.2)
    torch.testing.assert_close(task.loss(outputs, task.augment(images, labels)[1]), expected)
    assert task.loss(outputs, labels) == cross_entropy(outputs, labels)  # in validation
    with pytest.raises(InputError, match="d is no class"):
        loaded("loss.class_weights={d: 2}")


def test_mixup_blends_pixels_and_labels_by_the_same_share():
    write()
    task, _ = loaded("data.augment.mixup=0.4")
    labels, levels = torch.arange(3000) % 3, torch.tensor([0.0, 100, 250])
    torch.manual_seed(0)
    images, shares = task.augment(levels[labels].byte().view(-1, 1, 1, 1), labels)
    torch.testing.assert_close(images.flatten().float(), shares @ levels, atol=0.51, rtol=0)
    own = shares[range(3000), labels]
    assert own.var() == pytest.approx(1 / (4 * (2 * 0.4 + 1)), rel=0.05)  # that of Beta(0.4, 0.4)


def test_macro_f1_is_scikit_learns_when_classes_are_absent():
    true, predicted = torch.tensor([0, 0, 1, 4, 4, 4]), torch.tensor([0, 5, 0, 4, 4, 0])
    assert macro_f1(true, predicted) == pytest.approx(f1_score(true, predicted, average="macro"))


@pytest.mark.parametrize("split", ["test", "val"])
def test_f1_and_the_confusion_matrix_are_the_best_models(cli, split):
    write("photos/train")
    write(f"photos/{split}", shape=(12, 12))
    cli.train("image", RUN, FOLDER, "loader.batch_size=8", "train.epochs=6", "optim.lr=0.01")
    assert torch.load(RUN / "best.pt")["epoch"] < 6
    rows = table(cli.run("predict.py", RUN, f"photos/{split}"))
    true = [Path(row["input"]).parent.name for row in rows]
    predicted = [row["prediction"].lstrip("'") for row in rows]
    matrix = pd.read_csv(RUN / "confusion_matrix.csv", index_col=0)
    assert list(matrix.index) == list(matrix.columns) == ["'=a", "b", "c"]
    assert matrix.to_numpy().tolist() == confusion_matrix(true, predicted).tolist()
    expected = f1_score(true, predicted, average="macro")
    assert record(RUN)["metrics"][f"{split}/f1"] == pytest.approx(expected)


def test_all_options_together_resume_exactly_with_the_cache_or_without(cli):
    write()
    keys = [FOLDER, "data={folds: 3, fold: 1, augment: {mixup: 0.3}}", "loader.batch_size=8"]
    keys += ["loss={label_smoothing: 0.1, class_weights: balanced}", "schedule.epochs=2"]
    cli.train("image", "whole", *keys, "train.epochs=2", "data.cache=false")
    cli.train("image", RUN, *keys, "train.epochs=1")
    cli.run("train.py", "--resume", RUN, "train.epochs=2", "loader.num_workers=2")
    assert_same_run(RUN, Path("whole"))


def test_the_releases_run_on_a_folder_goes_on_to_the_releases_weights(cli, released):
    """Its dark file and its GoogLeNet got pixels of another scale than in a new run."""
    write(counts={"café\xa0noir": 5, "b": 5})
    Image.fromarray(np.arange(144, dtype=np.uint16).reshape(12, 12)).save("photos/b/dark.png")
    keys = [FOLDER, "train.epochs=1", "data.size=32", "model={name: googlenet, pretrained: true}"]
    keys.append("schedule.name=constant")
    name = torchvision.models.GoogLeNet_Weights.DEFAULT.url.rpartition("/")[2]
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save({}, f"hub/checkpoints/{name}")
    today, cli.project = cli.project, released
    cli.train("image", "old", *keys, TORCH_HOME=os.getcwd())
    shutil.copytree("old", RUN)
    predictions = []
    for run, cli.project in (("old", released), (RUN, today)):
        cli.run("train.py", "--resume", run, "train.epochs=2", TORCH_HOME=os.getcwd())
        predictions.append(table(cli.run("predict.py", run, "photos")))
    torch.testing.assert_close(weights(RUN), weights(Path("old")), rtol=0, atol=0)
    assert predictions[0] == predictions[1]
    assert cli.run("evaluate.py", RUN).result["test/loss"] == record(RUN)["metrics"]["test/loss"]
