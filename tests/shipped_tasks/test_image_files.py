"""Folders, label files and pixels as people have them, and the cache of what is read."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from engine import InputError
from harness import config_of, table
from tasks.image import files
from tasks.image.folder import list_folder
from tasks.image.task import ImageTask

pytestmark = pytest.mark.usefixtures("data_cache")
FOLDER = "data={name: folder, path: photos}"


def write(*folders, count=4):
    for folder in folders:
        rng = np.random.default_rng(zlib.crc32(folder.encode()))
        Path("photos", folder).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = Image.fromarray(rng.integers(0, 255, (12, 16, 3), dtype=np.uint8))
            image.save(Path("photos", folder, f"{index}.jpg"))


def listing(*keys):
    return list_folder(config_of("image", FOLDER, *keys).data)


def sizes(found):
    return {split: len(each) for split, each in found.splits.items()}


def class_of_each(*keys):
    found = listing(*keys)
    return {name: found.classes[n] for each in found.splits.values() for name, n in each}


def pixels(*keys):
    """Every image of every split, by its file."""
    task = ImageTask(config_of("image", FOLDER, *keys))
    task.prepare()
    splits = task.load_data().values()
    return {name: each[row][0] for each in splits for row, (name, _) in enumerate(each.files)}


def assert_same(one, two):
    torch.testing.assert_close(one, two, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Data", "TestImages"),
        ("trainset", "testset"),
        ("train2017", "test2017"),
        ("pets-train", "holdout-test"),
    ],
)
def test_split_folders_are_known_by_their_usual_names(train, test):
    write(*(f"{split}/{name}" for split in (train, test) for name in ("cat", "dog")))
    found = listing()
    assert found.classes == ["cat", "dog"] and sizes(found) == {"train": 6, "val": 2, "test": 8}
    assert all(name.startswith(test) for name, _ in found.splits["test"]) and not found.notes


@pytest.mark.parametrize(
    "names",
    [
        ["bullet_train", "car", "test_tube"],
        ["negative_test", "positive_test"],
        ["freight_train", "passenger_train"],
        ["invalid", "valid"],
        ["dev1", "dev2"],
        ["crash_test", "toy_train"],
    ],
)
def test_classes_may_have_a_splits_word_in_their_name(names):
    write(*names)
    assert listing().classes == names


def test_split_folders_without_classes_point_to_a_labels_file():
    write("train_images", "test_images")
    with pytest.raises(InputError, match="(?s)split into test_images, train_images.*data.labels"):
        listing()


@pytest.mark.parametrize(
    "folders",
    [
        "学習/cat 学習/dog 評価/cat 評価/dog",
        "seg_train/cat seg_train/dog seg_pred",
        "train_images eval_images",
        "train unlabeled",
        "data/train/cat data/test/cat samples",
    ],
)
def test_classes_that_may_be_splits_get_a_warning(folders):
    write(*folders.split())
    assert "may be splits" in listing().notes[0]


@pytest.mark.parametrize("test", ["test", "test/images", "test1", "test_set/unknown"])
def test_a_test_folder_without_labels_is_left_out_with_a_warning(test):
    write("train/cat", "train/dog", test)
    found = listing()
    assert sizes(found) == {"train": 6, "val": 2} and "has no labels" in found.notes[-1]


def test_files_that_are_left_out_are_counted():
    write("cat", "dog", ".")
    Path("photos/cat/scan.dcm").touch()
    assert listing().notes[0].startswith("5 files are left out")


def test_class_folders_that_look_the_same_are_one_class():
    write("train/café noir", "train/cafe\u0301\xa0noir", "train/ｔｅａ")
    write("val/café\u3000noir", "val/tea ")
    found = listing()
    assert found.classes == ["café\xa0noir", "ｔｅａ"] and "looks the same" in found.notes[0]
    assert [label for _, label in found.splits["train"]] == [0] * 8 + [1] * 4
    assert [label for _, label in found.splits["val"]] == [0] * 4 + [1] * 4


KINDS = {f"all/{index}.jpg": "猫" if index % 3 else "dog" for index in range(12)}
LABELS = "data.labels=labels.csv"


@pytest.mark.parametrize(
    ("spell", "options", "keys"),
    [
        ("all/{}.jpg", {"index": False}, []),
        ("{}", {"index": False, "sep": ";"}, []),
        ("{}.jpg", {"encoding": "utf-8-sig", "lineterminator": "\r\n"}, []),
        (".\\all\\{}.jpg", {"index": False, "header": False}, []),
        ("photos/all/{}.jpg", {"index": False, "encoding": "cp932"}, ["data.encoding=cp932"]),
    ],
)
def test_labels_come_from_a_file_as_people_save_it(spell, options, keys):
    write("all", count=12)
    frame = pd.DataFrame({"Kind": KINDS.values(), "Image": map(spell.format, range(12))})
    frame[::-1].to_csv("labels.csv", **options)
    assert class_of_each(LABELS, *keys) == KINDS


def test_what_a_labels_file_leaves_out_is_counted():
    write("all", count=8)
    rows = ["id,label,width", "0,1.0,3", "0,1.0,3", "1,,3", "2,NA,3", "3,0.0,3", "4,1,3", "5,0,3"]
    Path("labels.csv").write_text("\n".join(rows))
    assert class_of_each(LABELS) == {f"all/{n}.jpg": c for n, c in zip("0345", "1010", strict=True)}
    counted = [note.partition(": ")[2][:8] for note in listing(LABELS).notes]
    assert counted == ["2 rows w", "1 repeat", "4 images"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,kind\na/0.jpg,x\na/9.jpg,y", "row 3, column file: 'a/9.jpg' is no image"),
        ("file,kind\na/0.jpg,x\nc/1.jpg,y", "'c/1.jpg' is no image"),
        ("file,kind\n0.jpg,x\n1.jpg,y", "may be a/0.jpg or b/0.jpg"),
        ("file,kind\na/0.jpg,x\na/0,y", "has another class in row 2"),
        ("file,age\na/0.jpg,2.5\na/1.jpg,3", "'2.5' is an amount"),
        ("file,cat,dog\na/0.jpg,x,0\na/1.jpg,y,1", "Set data.target"),
        (",id,kind\n0,a/1,x\n1,a/0,y", "several of the columns"),
        ("file,kind\nq,x\nr,y", "none of the columns"),
    ],
)
def test_a_faulty_labels_file_is_refused_with_the_cause(text, message):
    write("a", "b")
    Path("labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        listing(LABELS)


def scans(brightest, kind=np.uint16):
    ramp = np.linspace(0, brightest, 256).reshape(16, 16).astype(kind)
    for name, image in {"rows": ramp, "columns": ramp.T.copy(), "dim": ramp // 2}.items():
        Path("photos", name).mkdir(parents=True)
        for file in ("0.tif", "1.png", "2.tif"):
            Image.fromarray(image).save(Path("photos", name, file))


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_keep_all_grey_levels_and_their_relative_brightness(bits):
    scans(2**bits - 1)
    read = pixels()
    assert read["rows/0.tif"][0].flatten().tolist() == list(range(256))
    assert read["rows/1.png"].equal(read["rows/0.tif"]) and read["dim/0.tif"].max() == 127


def test_a_range_that_does_not_fit_the_pixels_gets_a_warning(caplog):
    scans(4095)
    assert pixels("data.bits=16")["rows/0.tif"].max() == 15 and "data.bits=12." in caplog.text
    assert pixels("data.bits=10")["dim/0.tif"].max() == 255 and "clips them" in caplog.text


def test_an_offset_that_leaves_one_grey_gets_a_warning(caplog):
    for name in ("a", "b"):
        Path("photos", name).mkdir(parents=True)
        for n in range(4):
            image = (32768 + np.arange(256, dtype=np.uint16)).reshape(16, 16)
            Image.fromarray(image).save(f"photos/{name}/{n}.png")
    assert pixels()["a/0.png"].unique().tolist() == [128] and "nearly flat" in caplog.text


def deep_png(path, values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    kind = {3: 2, 4: 6}[values.shape[2]]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
    ]
    parts = [
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in [*chunks, b"IEND"]
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize("alpha", [0, 1])
def test_12_bit_colour_keeps_its_bits_despite_a_hot_pixel_in_each_file(alpha):
    values = np.random.default_rng(0).integers(0, 4096, (8, 8, 8, 3 + alpha))
    values[:, 0, 0] = values[..., 3:] = 65535
    for n, each in enumerate(values):
        deep_png(f"photos/{n % 2}/{n}.png", each)
    for keys, shift in (([], 4), (["data.bits=12"], 4), (["data.rules=1"], 8)):
        expected = (values[3, ..., :3] >> shift).clip(0, 255)
        assert pixels(*keys)["1/3.png"].permute(1, 2, 0).tolist() == expected.tolist()


def test_one_saturated_file_does_not_set_the_range():
    scans(4095)
    Image.fromarray(np.full((16, 16), 65535, np.uint16)).save("photos/dim/white.png")
    assert pixels()["rows/0.tif"][0].flatten().tolist() == list(range(256))


def test_a_prediction_scales_a_dark_scan_as_training_did(cli):
    scans(200)
    keys = [FOLDER, "train.epochs=40", "model.dropout=0", "select.metric=val/loss"]
    cli.train("image", "run", *keys)
    rows = table(cli.run("predict.py", "run", "photos"))
    assert [row["prediction"] for row in rows] == ["columns"] * 3 + ["dim"] * 3 + ["rows"] * 3


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read_and_a_far_larger_one_refused():
    write("cat", "dog")
    Image.new("L", (16320, 12240), 128).save(path := Path("photos/cat/big.jpg"), quality=20)
    assert pixels()["cat/big.jpg"].unique().tolist() == [128]
    size = (12240).to_bytes(2) + (16320).to_bytes(2)
    path.write_bytes(path.read_bytes().replace(size, (60000).to_bytes(2) * 2, 1))
    with pytest.raises(InputError, match="big.jpg: it has over 300 megapixels"):
        pixels()


@pytest.fixture
def opened(monkeypatch):
    """The files that Pillow has opened."""
    paths, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: paths.append(path) or real(path))
    return paths


def test_files_are_checked_and_decoded_once_whatever_the_split(opened):
    write("cat", "dog", count=100)
    first = pixels()
    assert_same(first, {name: files.read_image(Path("photos", name), 12, 3) for name in first})
    opened.clear()
    assert_same(pixels("data.folds=3", "data.fold=2", "data.augment.flip=true"), first)
    assert len(set(opened)) <= 32  # for their usual size


def test_an_image_that_is_edited_is_read_anew(data_cache):
    write("cat", "dog")
    before = pixels()
    shutil.copy2("photos/dog/0.jpg", "photos/cat/0.jpg")
    assert_same(pixels(), before | {"cat/0.jpg": before["dog/0.jpg"]})
    assert len(list(data_cache.glob("images/*.pixels"))) == 1
    Path("photos/cat/0.jpg").write_text("no image")
    with pytest.raises(InputError, match="0.jpg: it is not in a known format"):
        pixels()


def test_the_cache_stays_within_its_size_and_changes_no_pixel(data_cache, caplog):
    def used():
        return sum(path.stat().st_size for path in data_cache.glob("images/*.pixels"))

    write("cat", "dog")
    plain, each = pixels("data.cache=false"), 3 * 12 * 12
    assert used() == 0 and "holds" not in caplog.text
    limit = f"data.cache={5.5 * each / 2**30:.15f}"
    assert_same(pixels(limit), plain)
    assert used() == 5 * each and "holds 5 of 8" in caplog.text
    pixels(limit, "data.size=8")
    assert used() <= 5.5 * each
    assert_same(pixels("data.cache=true"), plain)
    assert used() >= 8 * each


def test_a_cache_that_is_cut_short_or_cannot_be_written_does_no_harm(data_cache, caplog):
    write("cat", "dog")
    plain = pixels()
    (path,) = data_cache.glob("images/*.pixels")
    path.write_bytes(path.read_bytes()[:1000])
    assert_same(pixels(), plain)
    shutil.rmtree(data_cache)
    data_cache.touch()
    assert_same(pixels(), plain)
    assert "Cannot write the cache" in caplog.text


def test_a_tiff_is_not_read_in_part():
    page, preview = Image.new("I;16", (8, 8), 9), Image.new("I;16", (4, 4))
    page.save("previewed.tif", save_all=True, append_images=[preview])
    page.save("stack.tif", save_all=True, append_images=[page])
    assert files.check_image(Path("previewed.tif"), 2) == files.check_image(Path("stack.tif"), 1)
    with pytest.raises(InputError, match="stack.tif: it has several pages"):
        files.check_image(Path("stack.tif"), 2)


def test_a_tiff_with_planes_of_16_bits_is_not_read_as_noise():
    tags = {256: [2], 257: [2], 258: [16] * 3, 262: [2], 273: [8, 16, 24], 277: [3], 278: [2]}
    tags |= {279: [8] * 3, 284: [2]}
    body, entries = struct.pack("<12H", *[10_000] * 12), b""
    for tag, values in tags.items():
        place, body = 8 + len(body), body + struct.pack(f"<{len(values)}H", *values)
        entries += struct.pack("<HHII", tag, 3, len(values), place if values[1:] else values[0])
    header = b"II*\0" + struct.pack("<I", 8 + len(body))
    Path("a.tif").write_bytes(header + body + struct.pack("<H", len(tags)) + entries + bytes(4))
    with pytest.raises(InputError, match="separate planes"):
        files.check_image(Path("a.tif"), 2)
