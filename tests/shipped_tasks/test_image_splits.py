"""Which files are samples, what their classes are, and which side each is on."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from engine import InputError
from harness import config_of
from tasks.image.folder import list_folder

pytestmark = pytest.mark.usefixtures("data_cache")

ROWS = np.arange(60)
PHOTOS = np.random.default_rng(0).integers(0, 256, (120, 12, 12), np.uint8)
MASKS = 255 * (np.arange(144).reshape(12, 12) < 20 + np.arange(120)[:, None, None]).astype(np.uint8)
LABELS = pd.DataFrame({"file": [f"{n}.png" for n in ROWS], "label": ROWS % 2})


def write(pattern, images=PHOTOS[:60]):
    names = [pattern.format(n=n, kind="ab"[n % 2]) for n in range(len(images))]
    for name, pixels in zip(names, images, strict=True):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(Path("photos", name))
    return names


def listing(*keys, labels=None):
    if labels is not None:
        labels.to_csv("t.csv", index=False)
        keys += ("data.labels=t.csv",)
    return list_folder(config_of("image", "data={name: folder, path: photos}", *keys).data)


def numbers(found):
    return {side: {int(Path(f).stem) for f, _ in files} for side, files in found.splits.items()}


@pytest.mark.parametrize(
    "images, masks",
    [
        ("{kind}/{kind} ({n}).png", "{kind}/{kind} ({n})_mask_1.png"),
        ("{kind}/images/{n}.png", "{kind}/masks/{n}.png"),
        ("{kind}/{n}.png", "GroundTruth/{n}.png"),
        ("{kind}/{n}.png", "{kind}/seg-{n}.jpg"),
        ("train/{kind}/{n}.jpg", "train/{kind}/{n}.png"),
    ],
)
def test_masks_are_no_samples(images, masks):
    names, _ = write(images), write(masks, MASKS[:60])
    found = listing()
    assert found.cache.names == sorted(names) and found.classes == ["a", "b"]
    assert [note[:18] for note in found.notes] == ["60 files are masks"]
    assert len(listing("data.keep_masks=true").cache.names) == 120


@pytest.mark.parametrize("images", [PHOTOS, MASKS])
def test_photos_or_drawings_of_masks_are_samples(images):
    write("mask/{n}.png", images[:60]), write("no_mask/{n}.png", images[60:])
    assert len(listing().cache.names) == 120


def test_a_labels_file_means_the_images_and_not_their_masks():
    names, masks = write("images/{n}.png"), write("masks/{n}.png", MASKS[:60])
    assert listing(labels=LABELS.assign(mask=masks)).cache.names == sorted(names)


@pytest.mark.parametrize("keys", [[], ["data.target=[scab,Rust,train]"]])
def test_one_hot_columns_give_the_classes_that_pandas_finds(keys):
    flags = pd.DataFrame(np.eye(3)[ROWS % 3], write("{n}.png"), ["train", "Rust", "scab"])
    found = listing(*keys, labels=flags.reset_index())
    classes = {name: found.classes[n] for each in found.splits.values() for name, n in each}
    assert classes == flags.idxmax(axis=1).to_dict()
    with pytest.raises(InputError, match="row 2 has several classes"):
        listing(*keys, labels=flags.assign(scab=1).reset_index())


@pytest.mark.parametrize("keys", [[], ["data.folds=3", "data.fold=1"]])
def test_copies_stay_on_one_side_whatever_their_format(keys):
    write("{kind}/{n}.png"), write("{kind}/again/{n}.bmp")
    found = numbers(listing(*keys))
    assert sum(map(len, found.values())) == 60 and len(found["test"]) == 6
    assert sum(map(len, numbers(listing(*keys, "data.rules=1")).values())) > 60


def test_a_subject_stays_on_one_side_and_is_not_split_unasked():
    write("{n}.png")
    labels = LABELS.assign(patient=ROWS // 6)
    with pytest.raises(InputError, match="data.subject=patient"):
        listing(labels=labels)
    found = numbers(listing("data.subject=patient", labels=labels))
    assert [len({n // 6 for n in each}) for each in found.values()] == [8, 1, 1]


def test_the_split_of_a_labels_file_is_used():
    write("{n}.png")
    labels = LABELS.assign(set=["train"] * 40 + ["test"] * 20).rename(columns={"label": "kind"})
    found = numbers(listing(labels=labels))
    assert found["test"] == {*ROWS[40:]} and len(found["val"]) == 4
    assert len(numbers(listing("data.split=random", labels=labels))["test"]) == 6


def test_folders_for_train_and_test_split_the_images_of_a_labels_file():
    names = write("train/{n}.png", PHOTOS[:40]) + write("test/{n}.png", PHOTOS[40:60])
    found = listing(labels=LABELS.assign(file=names))
    assert {name for name, _ in found.splits["test"]} == {*names[40:]}


@pytest.mark.parametrize("pattern", ["{}/", "{}_images/", "images/{}/"])
@pytest.mark.parametrize("keys", [[], ["data.subject=patient"]])
def test_folders_give_the_split_of_a_labels_file_and_validation_follows_its_subjects(pattern, keys):
    names = write(pattern.format("train") + "{n}.png", PHOTOS[:40])
    names += write(pattern.format("test") + "{n}.png", PHOTOS[40:60])
    found = listing(*keys, labels=LABELS.assign(file=names, patient=ROWS // 4))
    assert {name for name, _ in found.splits["test"]} == {*names[40:]}
    train, val = ({n // 4 for n in numbers(found)[side]} for side in ("train", "val"))
    assert val and not train & val


def test_folders_that_only_have_train_or_test_in_their_names_give_no_split():
    names = write("train_station/{n}.png", PHOTOS[:40]) + write("test_tube/{n}.png", PHOTOS[40:60])
    found = listing(labels=LABELS.assign(file=names))
    assert [len(found.splits[side]) for side in ("train", "val", "test")] == [48, 6, 6]
