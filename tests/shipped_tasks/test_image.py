import csv
import hashlib
import io
import os
import pickle
import shutil
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from engine import InputError
from harness import assert_same_run, weights, write_idx_files
from tasks.image.augment import augment_images
from tasks.image.config import Augment, Backbone, Cnn, Folder, ImageConfig
from tasks.image.files import read_image
from tasks.image.folder import list_folder
from tasks.image.task import ImageTask

pytestmark = pytest.mark.usefixtures("data_cache")
RUN = Path("run")
COLOURS = {"=red": (250, 0, 0), "緑": (0, 250, 0), "blue sky": (0, 0, 250)}
PHOTOS = "data={name: folder, path: photos}"


def photos(root="photos", classes=COLOURS, count=10, height=12):
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            suffix = (".png", ".JPG", ".bmp")[index % 3]
            Image.new("RGB", (12 + index, height), COLOURS[name]).save(
                Path(root, name, f"{index}{suffix}")
            )


def listing(**options):
    return list_folder(Folder(path=Path("photos"), **options))


def predictions(done):
    return {row["input"]: row["prediction"] for row in csv.DictReader(io.StringIO(done.out))}


def test_digits_reach_97_percent(cli):
    assert cli.train("image", RUN).result["metrics"]["test/accuracy"] >= 0.97


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    whole, digits = ImageTask(ImageConfig(task="image")).load_data()["val"].dataset, load_digits()
    assert np.allclose(whole.tensors[0][:, 0] / 255, digits.images / 16, atol=0.005)
    assert whole.tensors[1].tolist() == digits.target.tolist()


@pytest.mark.skipif(
    "REAL_DATA" not in os.environ, reason="REAL_DATA names no folder with mnist_5k.csv.gz"
)
def test_mnist_as_png_files_reaches_95_percent_and_predicts_class_names(cli):
    harness.write_mnist_pngs(Path("photos"))
    assert (
        cli.train("image", RUN, PHOTOS, "train.epochs=3").result["metrics"]["test/accuracy"] >= 0.95
    )
    predicted = predictions(cli.run("predict.py", RUN, "photos"))
    assert len(predicted) == 5000
    assert sum(Path(path).parent.name == name for path, name in predicted.items()) >= 0.95 * 5000


def test_a_folder_trains_and_its_class_names_travel_with_the_checkpoint(cli):
    photos()
    cli.train("image", RUN, PHOTOS, "loader.batch_size=8")
    assert torch.load(RUN / "best.pt")["info"]["classes"] == sorted(COLOURS)
    Path("photos").rename("moved")
    predicted = predictions(cli.run("predict.py", RUN, "moved/緑/1.JPG", "moved/=red"))
    assert list(predicted.values()) == ["緑"] + ["'=red"] * 10
    assert "data.path" in cli.run("evaluate.py", RUN, status=2).err
    assert cli.run("evaluate.py", RUN, "data.path=moved").result["test/accuracy"] == 1
    Path("moved/緑/1.JPG").rename("moved/緑/99.JPG")
    assert "other data" in cli.run("evaluate.py", RUN, "data.path=moved").err
    assert "gone.png: No such file" in cli.run("predict.py", RUN, "gone.png", status=2).err


def test_augmented_training_is_the_same_with_any_workers_and_across_a_resume(cli):
    photos()
    augment = "data.augment={flip: true, rotate: 20, shift: 0.1, zoom: 0.1, contrast: 0.3}"
    same = [PHOTOS, augment, "loader.batch_size=8", "schedule.epochs=4"]
    cli.train("image", "whole", *same, "train.epochs=4", "loader.num_workers=0")
    cli.train("image", RUN, *same, "train.epochs=2", "loader.num_workers=2")
    cli.run("train.py", "--resume", RUN, "train.epochs=4", "loader.num_workers=1")
    assert_same_run(RUN, Path("whole"))
    assert all(tensor.is_contiguous() for tensor in weights(RUN).values())


def test_the_split_is_by_class_seeded_and_ignores_hidden_and_system_files():
    photos()
    clean = listing()
    for junk in (
        "緑/._0.png",
        "緑/Thumbs.db",
        "緑/@eaDir/0.png",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/a/0.png",
    ):
        Path("photos", junk).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", junk).write_text("junk")
    Path("photos/緑/loop").symlink_to("..")
    assert listing().splits == clean.splits != listing(split_seed=1).splits
    labels = {split: [label for _, label in files] for split, files in clean.splits.items()}
    assert labels == {"train": [0] * 8 + [1] * 8 + [2] * 8, "val": [0, 1, 2], "test": [0, 1, 2]}
    assert len(set(clean.cache.names)) == 30


def test_a_class_missing_from_val_shifts_no_label():
    photos("photos/train")
    photos("photos/val", ["緑"], count=2, height=13)
    found = listing()
    assert [found.classes[label] for _, label in found.splits["val"]] == ["緑", "緑"]
    assert {split: len(files) for split, files in found.splits.items()} == {"train": 30, "val": 2}
    Path("photos/val").rename("photos/test")
    assert {split: len(files) for split, files in listing().splits.items()} == {
        "train": 27,
        "val": 3,
        "test": 2,
    }
    shutil.move("photos/train/緑", "photos/test/fox")
    with pytest.raises(InputError, match="classes that train lacks: fox, 緑"):
        listing()


def test_a_class_may_be_called_train():
    photos()
    Path("photos/緑").rename("photos/train")
    assert listing().classes == ["=red", "blue sky", "train"]


def test_unreadable_images_are_named(cli):
    photos()
    Path("photos/緑/bad.png").write_text("not an image")
    done = cli.train("image", RUN, PHOTOS, status=2)
    assert "bad.png" in done.err and "Traceback" not in done.err and not RUN.exists()
    Path("photos/緑/bad.png").unlink()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8))
    noise.save(cut := Path("photos/緑/1.JPG"), "JPEG")
    whole = cut.read_bytes()
    cut.write_bytes(whole[:1500])
    assert cut.name in cli.train("image", RUN, PHOTOS, status=2).err and not RUN.exists()
    cut.write_bytes(whole.replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x0f"))
    assert cut.name in cli.train("image", RUN, PHOTOS, status=2).err and not RUN.exists()
    uncached = ["data.cache=false", "loader.num_workers=1"]
    done = cli.train("image", RUN, PHOTOS, *uncached, status=2)  # only decoding finds it
    assert cut.name in done.err and "Traceback" not in done.err


def test_pixels_without_a_known_range_are_refused():
    for kind in (np.float32, np.int32):
        Image.fromarray(np.ones((8, 8), kind)).save("deep.tif")
        with pytest.raises(InputError, match="deep.tif: its 32-bit or signed pixels"):
            read_image(Path("deep.tif"), 8, 3)


def test_split_names_are_never_taken_for_classes():
    for split in ("Training", "dev", "testing", "extra"):
        photos(f"photos/{split}", count=1)
    assert listing().splits.keys() == {"train", "val", "test"}
    assert listing().notes == ["No image is taken from these folders: extra."]
    assert listing().classes == sorted(COLOURS) and len(listing().cache.names) == 9
    shutil.rmtree("photos")
    photos(classes=["緑", "=red"])
    Path("photos/緑").rename("photos/train")
    Path("photos/=red").rename("photos/test")
    with pytest.raises(InputError, match="looks split into test, train"):
        listing()


def test_every_colour_mode_and_exif_rotation_reads_alike():
    grey = np.zeros((16, 16), np.uint8)
    grey[:8], grey[8:, :8] = 255, 102
    image = Image.fromarray(grey)
    image.save("grey.png")
    for mode, name in [
        ("P", "p.gif"),
        ("RGBA", "rgba.png"),
        ("LA", "la.png"),
        ("CMYK", "cmyk.jpg"),
    ]:
        image.convert(mode).save(name, quality=100)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    clear = np.dstack([grey * (grey != 255)] * 3 + [(grey != 255) * np.uint8(255)])
    Image.fromarray(clear).save("clear.png")  # black under the transparent part
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save("turned.jpg", exif=exif, quality=100)
    for name in os.listdir():
        for channels in (1, 3):
            expected = torch.from_numpy(grey).expand(channels, -1, -1)
            torch.testing.assert_close(
                read_image(Path(name), 16, channels), expected, atol=2, rtol=0, msg=name
            )


def test_each_image_gets_its_own_augmentation():
    images = torch.arange(64, dtype=torch.uint8).view(1, 1, 8, 8).repeat(50, 1, 1, 1)
    torch.manual_seed(0)
    flipped = augment_images(images, Augment(flip=True))
    assert {tuple(image[0, 0].tolist()) for image in flipped} == {
        tuple(range(8)),
        tuple(range(7, -1, -1)),
    }
    for key in ("rotate", "shift", "zoom", "brightness", "contrast"):
        changed = augment_images(images * 3, Augment(**{key: 90.0 if key == "rotate" else 0.5}))
        assert len(changed.unique(dim=0)) > 25, key


@pytest.mark.parametrize("side", [4, 8, 28, 37, 64])
@pytest.mark.parametrize("layers", [1, 6])
def test_the_cnn_fits_any_size(side, layers):
    from tasks.image.models import small_cnn

    assert small_cnn(Cnn(layers=layers), 3, side, 5)(torch.zeros(2, 3, side, side)).shape == (2, 5)


def test_a_torchvision_model_trains_on_grey_images(cli):
    done = cli.train(
        "image", RUN, "model.name=shufflenet_v2_x0_5", "train.epochs=1", "data.val_fraction=0.7"
    )
    assert done.result["metrics"]["train/loss"] < 3
    assert weights(RUN)["fc.weight"].shape == (10, 1024)
    assert "Did you mean resnet18?" in cli.train("image", "x", "model.name=resnet-18", status=2).err


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "googlenet"])
def test_pretrained_weights_come_from_torchs_cache_with_a_new_head(name, monkeypatch):
    import torchvision

    monkeypatch.setenv("TORCH_HOME", os.getcwd())
    options = {"init_weights": False} if name == "googlenet" else {}
    published = torchvision.models.get_model(name, **options).state_dict()
    old_names = {
        k.replace(".norm1.", ".norm.1.").replace(".conv2.", ".conv.2.") if "dense" in k else k: v
        for k, v in published.items()
    }
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(
        old_names,
        "hub/checkpoints/"
        + torchvision.models.get_model_weights(name).DEFAULT.url.rpartition("/")[2],
    )
    task = ImageTask(ImageConfig(task="image", model=Backbone(name=name, pretrained=True)))
    task.load_data()
    model = task.build_model()
    *body, _, head = model.state_dict().items()
    assert all(torch.equal(value, published[key]) for key, value in body) and head[1].shape == (10,)
    assert task.forward(model, torch.zeros(2, 1, 8, 8, dtype=torch.uint8)).shape == (2, 10)
    assert task.info["input_side"] == 224


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_downloaded_data_sets_are_read_in_torchvisions_layout(cli, name, folder):
    labels = np.arange(120) % 2
    images = np.repeat(labels * 255, 28 * 28).reshape(-1, 28, 28)
    write_idx_files(Path("data", folder, "raw"), images, labels, is_test=slice(20))
    done = cli.train("image", RUN, f"data.name={name}", "loader.batch_size=8", "train.epochs=2")
    assert done.result["metrics"]["test/accuracy"] == 1
    assert torch.load(RUN / "best.pt")["info"]["classes"][1] == {"mnist": "1"}.get(name, "Trouser")


def test_a_download_with_its_own_test_set_leaves_the_rest_to_val_fraction():
    config = harness.config_of("image", "data.name=mnist", "data.val_fraction=0.9")
    assert config.data.val_fraction == 0.9
    with pytest.raises(InputError, match="leave nothing"):
        harness.config_of("image", "data.val_fraction=0.9")


@pytest.fixture
def server(monkeypatch):
    """Serves the test's folder on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as http:
        threading.Thread(target=http.serve_forever).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def test_cifar_is_fetched_once_and_a_failed_download_says_what_to_do(monkeypatch, server):
    from torchvision.datasets import CIFAR10

    from tasks.image.config import Download
    from tasks.image.public import load_public

    monkeypatch.setattr(CIFAR10, "url", f"{server}/mirror.tar.gz")
    data = Download(name="cifar10", path=Path("data"))
    with pytest.raises(InputError, match="Cannot download cifar10"):
        load_public(data)
    (folder := Path(CIFAR10.base_folder)).mkdir()
    planes = np.tile(np.repeat(np.uint8([1, 2, 3]), 1024), (20, 1))
    (folder / "batch").write_bytes(pickle.dumps({"data": planes, "labels": [0, 1] * 10}))
    (folder / "meta").write_bytes(pickle.dumps({"label_names": ["cat", "dog"]}))
    with tarfile.open("mirror.tar.gz", "w:gz") as archive:
        archive.add(folder)
    md5 = {
        path.name: hashlib.md5(path.read_bytes()).hexdigest()
        for path in [*folder.iterdir(), Path("mirror.tar.gz")]
    }
    for name, value in {
        "tgz_md5": md5["mirror.tar.gz"],
        "train_list": [["batch", md5["batch"]]],
        "test_list": [["batch", md5["batch"]]],
        "meta": {"filename": "meta", "key": "label_names", "md5": md5["meta"]},
    }.items():
        monkeypatch.setattr(CIFAR10, name, value)
    load_public(data)
    Path("mirror.tar.gz").unlink()
    splits, classes = load_public(data)
    assert classes == ["cat", "dog"] and splits["test"][0][0][:, 0, 0].tolist() == [1, 2, 3]


def test_a_vits_weights_load_under_their_published_names_as_in_torchvision():
    from torchvision.models import VisionTransformer

    from tasks.image.models import _load_what_fits

    published, theirs, ours = (VisionTransformer(8, 4, 2, 1, 4, 8) for _ in range(3))
    weights = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for name, value in published.state_dict().items()
    }
    theirs.load_state_dict(weights)
    _load_what_fits(ours, dict(weights))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
