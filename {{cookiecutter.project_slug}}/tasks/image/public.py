"""Public data sets, held in memory as uint8 [images, channels, height, width]."""

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from engine import InputError
from tasks.image.config import Digits, Download
from tasks.image.splits import split_by_class

TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
TORCHVISION |= {"cifar100": "CIFAR100"}


def load_public(data: Digits | Download) -> tuple[dict[str, Any], list[str]]:
    """The splits and the class names."""
    if isinstance(data, Digits):
        whole, own_test, classes = _digits(), {}, [str(digit) for digit in range(10)]
    else:
        train, test = (fetch(data, train) for train in (True, False))
        whole, own_test = _tensors(train), {"test": _tensors(test)}
        classes = [name.partition(" - ")[0] for name in train.classes]  # MNIST has "0 - zero"
    shares = split_by_class(whole.tensors[1].tolist(), data, 0 if own_test else data.test_fraction)
    return {split: Subset(whole, rows) for split, rows in shares.items()} | own_test, classes


def _digits() -> TensorDataset:
    """scikit-learn's 8x8 digits, read from its file: importing sklearn takes two seconds."""
    package = importlib.util.find_spec("sklearn")
    if not (package and package.origin):
        raise InputError("data.name: digits comes with scikit-learn, which is not installed.")
    path = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.int64))
    images = (table[:, :-1] * 255 // 16).to(torch.uint8).reshape(-1, 1, 8, 8)
    return TensorDataset(images, table[:, -1].clone())


def fetch(data: Download, train: bool) -> Any:
    from torchvision import datasets

    kind = getattr(datasets, TORCHVISION[data.name])
    try:
        return kind(data.path, train=train, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot download {data.name} into {data.path}: {str(error).strip().splitlines()[-1]}\n"
            f"On a machine with a network, run torchvision.datasets.{kind.__name__}(FOLDER, "
            "download=True), then copy FOLDER here and set data.path to it."
        ) from None


def _tensors(dataset: Any) -> TensorDataset:
    images = torch.as_tensor(dataset.data)
    images = images[:, None] if images.dim() == 3 else images.permute(0, 3, 1, 2)
    return TensorDataset(images.contiguous(), torch.as_tensor(dataset.targets))
