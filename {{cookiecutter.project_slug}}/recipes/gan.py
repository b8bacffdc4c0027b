"""A DCGAN (Radford et al. 2016) on 28x28 images.

Result: from 5,000 MNIST digits, in three minutes on two cores, it draws rough digits. A classifier
finds each of the ten in 4.6% to 13.9% of them, for three seeds.

It shows two optimizers, a `train_step` of its own, and training without a validation set.

    python train.py -c recipes/gan.yaml data.path=mnist.csv.gz
"""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

from engine import Section, Step, SupervisedTask
from tasks._files.config import FilesConfig
from tasks._files.pixels import Pixels, read_pixels
from tasks._files.splits import TRAIN


class Model(Section):
    latent: PositiveInt = 32
    width: PositiveInt = 32


class GanConfig(FilesConfig):
    data: Pixels = Pixels()
    model: Model = Model()


class Networks(nn.Module):
    """Both networks are one model, so that they are moved and saved together."""

    def __init__(self, size: Model) -> None:
        super().__init__()
        self.latent, width = size.latent, size.width
        self.generator = nn.Sequential(
            nn.Linear(size.latent, 2 * width * 49),
            nn.Unflatten(1, (2 * width, 7, 7)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(2 * width * 49, 1),
        )

    def forward(self, real: Tensor) -> Any:
        """Return as many fake images as there are real ones."""
        return self.generator(torch.randn(len(real), self.latent, device=real.device))


def discriminator_loss(model: Networks, real: Tensor, _: Any) -> dict[str, Tensor]:
    with torch.no_grad():
        fake = model(real)
    on_real, on_fake = model.discriminator(real), model.discriminator(fake)
    return {
        "loss": softplus(-on_real) + softplus(on_fake),
        "belief_in_real": on_real.sigmoid(),
        "belief_in_fake": on_fake.sigmoid(),
    }


def generator_loss(model: Networks, real: Tensor, _: Any) -> Tensor:
    return softplus(-model.discriminator(model(real)))


class Gan(SupervisedTask):
    config: GanConfig
    splittable = True  # Only BatchNorm joins a batch's samples, and the engine sees to that.

    def load_data(self) -> dict[str, Any]:
        images, sides = read_pixels(self.config.data)
        images = images if sides is None else images[sides == TRAIN]
        return {"train": TensorDataset(images, torch.zeros(len(images)))}  # the targets are unused

    def build_model(self) -> nn.Module:
        return Networks(self.config.model)

    def build_optimizer(self, model: Any) -> dict[str, Any]:
        from_config = super().build_optimizer  # or build any torch optimizer yourself
        return {name: from_config(network) for name, network in model.named_children()}

    def train_step(self, step: Step) -> None:
        step.update(discriminator_loss, "discriminator")
        step.update(generator_loss, "generator")

    def after_validation(self, model: Any, metrics: Mapping[str, float]) -> None:
        fixed = torch.Generator().manual_seed(0)  # the same codes in every epoch
        codes = torch.randn(64, model.latent, generator=fixed)
        self.run.log_image("samples", model.generator(codes.to(self.run.device)))
