"""Faster R-CNN on boxes in COCO's format. It needs torchvision, timm and pycocotools.

Result: on the drawn shapes, a test mAP of 0.88, and of 1.00 at an IoU of 0.5, for one seed. The
untouched model has 0.0005.

It shows lists of images as batches, a model that computes its own losses, and COCO's mAP.

    python train.py -c recipes/detection.yaml data.path=photos/annotations.json
"""

import contextlib
import io
import json
import math
import statistics
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import timm
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import PositiveInt
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from engine import Config, InputError, Section, Select, Step, SupervisedTask
from recipes._coco import Boxes, CocoData, draw_shapes, load_coco, read_image
from tasks._files.splits import seed_of


class Model(Section):
    name: str = "resnet18.a1_in1k"
    """A timm backbone under new heads, or a fasterrcnn_* of torchvision with its COCO weights."""
    size: PositiveInt | None = None
    """The shorter side that images are resized to; null is their median, up to 800."""


class DetectionConfig(Config):
    data: CocoData = CocoData()
    model: Model = Model()
    select: Select = Select(metric="val/map", mode="max")


class Pyramid(nn.Module):
    """A timm backbone's last three stages and a feature pyramid, at strides of 8 to 64."""

    out_channels = 128

    def __init__(self, name: str) -> None:
        super().__init__()
        if timm.get_pretrained_cfg(name).fixed_input_size:
            raise InputError(f"model.name: {name} takes one size only. Try convnext_tiny.")
        body = timm.create_model(name, True, features_only=True, out_indices=(-3, -2, -1))
        self.body = timm.layers.freeze_batch_norm_2d(body)  # A detector's batches are small.
        widths = body.feature_info.channels()
        self.fpn = ops.FeaturePyramidNetwork(widths, self.out_channels, LastLevelMaxPool())

    def forward(self, images: Tensor) -> Any:
        return self.fpn(OrderedDict(zip("012", self.body(images), strict=True)))


class Detection(SupervisedTask):
    config: DetectionConfig

    def prepare(self) -> None:
        if not self.config.data.path:
            draw_shapes()

    def load_data(self) -> dict[str, Any]:
        sets, self.info["classes"] = load_coco(self.config.data, seed_of(self.config))
        sides = [min(sample.size) for sample in sets["train"].samples]
        self.info["size"] = min(800, statistics.median_high(sides))
        self.info["most_boxes"] = max(len(each.boxes) for each in sets["train"].samples)
        return sets

    def collate(self, samples: list[tuple[Tensor, Boxes]]) -> tuple[list[Tensor], list[Boxes]]:
        return [image for image, _ in samples], [target for _, target in samples]

    def build_model(self) -> Any:
        name, size = self.config.model.name, self.config.model.size or self.info["size"]
        labels = 1 + len(self.info["classes"])  # Label 0 is the background.
        sizes = {"min_size": size, "max_size": size * 5 // 3}
        most = max(100, 2 * self.info["most_boxes"])  # torchvision's 100 are too few for a crowd.
        sizes |= {"box_detections_per_img": most, "rpn_pre_nms_top_n_test": 10 * most}
        if name in models.list_models(include="fasterrcnn_*"):
            model = models.get_model(
                name, weights="DEFAULT", rpn_post_nms_top_n_test=10 * most, **sizes
            )
            width = model.roi_heads.box_predictor.cls_score.in_features
            model.roi_heads.box_predictor = FastRCNNPredictor(width, labels)
        elif timm.is_model(name):
            backbone = Pyramid(name)
            sides = [[16, 32], [48, 64], [96, 128], [256, 512]]  # Each level has its anchors.
            model = FasterRCNN(
                backbone,
                labels,
                image_mean=backbone.body.pretrained_cfg["mean"],  # It was trained with these.
                image_std=backbone.body.pretrained_cfg["std"],
                rpn_anchor_generator=AnchorGenerator(sides, [[0.5, 1, 2]] * len(sides)),
                rpn_post_nms_top_n_test=3 * most,
                box_batch_size_per_image=128,
                **sizes,
            )
        else:
            raise InputError(f"model.name: {name} is no timm model, and no fasterrcnn_* either.")
        return model

    def train_step(self, step: Step) -> None:
        def losses(model: nn.Module, images: list[Tensor], targets: list[Boxes]) -> Any:
            # A crowd's box is no object. It only tells the evaluation what to ignore.
            objects = [{k: v[~each["iscrowd"]] for k, v in each.items()} for each in targets]
            parts = model(images, objects)
            return {"loss": sum(parts.values()), **parts}

        step.update(losses)

    def forward(self, model: nn.Module, inputs: list[Tensor]) -> list[Boxes]:
        # A batch is padded to its largest image, which would change the boxes of the others.
        return [model([image])[0] for image in inputs]

    def measure(self, outputs: list[Boxes], targets: list[Boxes]) -> dict[str, list[Boxes]]:
        return {"found": outputs, "true": targets}

    def summarize(self, values: Mapping[str, list[Boxes]]) -> dict[str, float]:
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            scorer = COCOeval(self.as_coco(values["true"]), self.as_coco(values["found"]), "bbox")
            scorer.evaluate()
            scorer.accumulate()
            scorer.summarize()
        # It gives -1 where there are no true boxes.
        scores = [math.nan if score < 0 else score for score in scorer.stats]
        return {"map": scores[0], "map50": scores[1]}

    def as_coco(self, images: list[Boxes]) -> Any:
        boxes = [box | {"image_id": n} for n, each in enumerate(images) for box in listed(each)]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": n} for n in range(len(images))],
            "categories": [{"id": n + 1} for n in range(len(self.info["classes"]))],
            "annotations": [box | {"id": n + 1} for n, box in enumerate(boxes)],
        }
        coco.createIndex()
        return coco

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        return ((path, read_image(path)) for path in inputs)

    def describe(self, output: Boxes) -> dict[str, Any]:
        found = [
            {
                "class": self.info["classes"][box["category_id"] - 1],
                "score": round(box["score"], 3),
                "bbox": [round(value, 1) for value in box["bbox"]],
            }
            for box in listed(output)
            if box["score"] >= self.config.data.min_score
        ]
        return {"count": len(found), "boxes": json.dumps(found, ensure_ascii=False)}

    def export_notes(self) -> dict[str, Any]:
        inputs = "A list of upright RGB images, channels first, with values from 0 to 1."
        return {"inputs": inputs, "labels": ["background", *self.info["classes"]]}


def listed(image: Boxes) -> Iterator[dict[str, Any]]:
    """Yield an image's boxes as COCO writes them: left, top, width and height."""
    count = len(image["boxes"])
    columns = {
        "bbox": ops.box_convert(image["boxes"], "xyxy", "xywh"),
        "area": ops.box_area(image["boxes"]),
        "category_id": image["labels"],
        "score": image.get("scores", torch.ones(count)),
        "iscrowd": image.get("iscrowd", torch.zeros(count)),
    }
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        yield dict(zip(columns, row, strict=True))
