"""The small CNN, and torchvision's classifiers."""

from typing import Any

import torch
import torchvision
from torch import nn

from engine import InputError
from tasks.image.config import Cnn, Torchvision

GRID = 4  # the side of the feature map that the CNN's last layer sees
FIXED_SIZE = ("alexnet", "inception", "maxvit", "vit_")


def small_cnn(config: Cnn, channels: int, side: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for index in range(config.layers):
        width = config.hidden * min(index + 1, 2)
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]
        if side >= 2 * GRID:
            layers, side = [*layers, nn.MaxPool2d(2)], side // 2
        layers, channels = [*layers, nn.ReLU()], width
    if side >= 2 * GRID:  # adaptive pooling has no deterministic backward pass on a GPU
        layers, side = [*layers, nn.AvgPool2d(side // GRID)], side // (side // GRID)
    head = [nn.Flatten(), nn.Dropout(config.dropout), nn.Linear(channels * side**2, classes)]
    return nn.Sequential(*layers, *head)


def torchvision_model(config: Torchvision, side: int, classes: int) -> nn.Module:
    options: dict[str, Any] = {}
    if config.name in ("googlenet", "inception_v3"):  # their side outputs need a loss of their own
        options = {"aux_logits": False, "init_weights": True}
    if config.name.startswith("vit_"):
        options = {"image_size": side}
    model: nn.Module = torchvision.models.get_model(config.name, num_classes=classes, **options)
    return model


def load_pretrained(model: nn.Module, config: Torchvision) -> None:
    """All that fits, which leaves the new classes' layer as it was initialised."""
    own = model.state_dict()
    weights = _pretrained_weights(config)
    # DenseNet's files have older names: "norm.1" for "norm1".
    for old in [key for key in weights if ".denselayer" in key]:
        weights[old.replace(".1.", "1.").replace(".2.", "2.")] = weights.pop(old)
    own.update({k: v for k, v in weights.items() if k in own and v.shape == own[k].shape})
    model.load_state_dict(own)


def _pretrained_weights(config: Torchvision) -> dict[str, Any]:
    weights = torchvision.models.get_model_weights(config.name).DEFAULT
    try:
        return dict(weights.get_state_dict(check_hash=True, map_location="cpu"))
    except OSError as error:
        raise InputError(
            f"Cannot download the weights of {config.name}: {error}\n"
            f"Fetch {weights.url} elsewhere and put it in {torch.hub.get_dir()}/checkpoints/."
        ) from None


def usual_side(config: Torchvision, image_side: int) -> int:
    """The side that the model was designed for, unless it is untrained and can take less."""
    designed = torchvision.models.get_model_weights(config.name).DEFAULT.transforms().crop_size[0]
    flexible = not config.pretrained and not config.name.startswith(FIXED_SIZE)
    return int(min(max(image_side, 32), designed) if flexible else designed)
