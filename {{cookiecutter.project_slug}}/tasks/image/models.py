"""The small CNN, and the classifiers of torchvision and timm, which are imported only if used."""

from typing import Any, NamedTuple

import torch
from torch import nn

from engine import InputError
from tasks.image.config import Backbone, Cnn

GRID = 4  # the side of the feature map that the CNN's last layer sees
FIXED_SIZE = ("alexnet", "inception", "maxvit", "vit_")
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each colour's mean and deviation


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


class Design(NamedTuple):
    """Describes the input that a backbone was made for."""

    side: int
    least_side: int
    normalisation: tuple[tuple[float, ...], ...]  # as IMAGENET
    resize: dict[str, Any]  # arguments for timm's create_transform


def design_of(config: Backbone) -> Design:
    if config.timm_name:
        import timm

        own = timm.get_pretrained_cfg(config.timm_name)
        side, scale = own.input_size[1], (tuple(own.mean), tuple(own.std))
        is_fixed = own.fixed_input_size or config.timm_name.startswith(("csat", "inception"))
        least = side if is_fixed else (own.min_input_size or (3, 32, 32))[1]
        keys = ("crop_pct", "crop_mode", "interpolation", "mean")
        return Design(side, least, scale, {key: getattr(own, key) for key in keys})
    import torchvision

    own = torchvision.models.get_model_weights(config.name).DEFAULT.transforms()
    side, scale = own.crop_size[0], (tuple(own.mean), tuple(own.std))
    if config.name in ("googlenet", "inception_v3"):  # what their transform_input amounts to
        scale = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    crop = side / own.resize_size[0] - 1e-9  # timm divides by it, and rounds down
    resize = {"crop_pct": crop, "interpolation": own.interpolation.value}
    return Design(side, side if config.name.startswith(FIXED_SIZE) else 32, scale, resize)


def timm_model(name: str, side: int, classes: int, pretrained: bool) -> nn.Module:
    import timm

    own = timm.get_pretrained_cfg(name)
    if pretrained and not own.has_weights:
        raise InputError(f"timm has no weights for {name}. Set model.pretrained=false.")
    options = {"img_size": side} if own.fixed_input_size and side != own.input_size[1] else {}
    try:
        model: nn.Module = timm.create_model(name, pretrained, num_classes=classes, **options)
    except OSError as error:
        raise InputError(
            f"Cannot download the weights of timm/{name}: {error}\nOn a machine with a network, "
            f"run timm.create_model({name!r}, pretrained=True), and copy ~/.cache/huggingface here."
        ) from None
    return model


def torchvision_model(name: str, side: int, classes: int, pretrained: bool) -> nn.Module:
    import torchvision

    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):  # their side outputs need a loss of their own
        options = {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        options = {"image_size": side}
    model: nn.Module = torchvision.models.get_model(name, num_classes=classes, **options)
    if pretrained:
        weights = _torchvision_weights(name)
        if name.startswith("vit_"):  # Its position embedding has a row for each patch.
            resize = torchvision.models.vision_transformer.interpolate_embeddings
            weights = resize(side, model.patch_size, weights)
        _load_what_fits(model, weights)
    return model


def _load_what_fits(model: nn.Module, weights: dict[str, Any]) -> None:
    """This leaves the new classes' layer as it was initialised."""
    own = model.state_dict()
    # The files have older names: DenseNet's "norm.1" for "norm1", and ViT's "linear_1" for "0".
    for old in [key for key in weights if ".denselayer" in key]:
        weights[old.replace(".1.", "1.").replace(".2.", "2.")] = weights.pop(old)
    for old in [key for key in weights if ".mlp.linear_" in key]:
        weights[old.replace("linear_1", "0").replace("linear_2", "3")] = weights.pop(old)
    own.update({k: v for k, v in weights.items() if k in own and v.shape == own[k].shape})
    model.load_state_dict(own)


def _torchvision_weights(name: str) -> dict[str, Any]:
    import torchvision

    weights = torchvision.models.get_model_weights(name).DEFAULT
    try:
        return dict(weights.get_state_dict(check_hash=True, map_location="cpu"))
    except OSError as error:
        raise InputError(
            f"Cannot download the weights of {name}: {error}\n"
            f"Fetch {weights.url} elsewhere and put it in {torch.hub.get_dir()}/checkpoints/."
        ) from None
