"""A variational autoencoder (Kingma and Welling 2014) on 28x28 images, with KL annealing.

Result: a negative ELBO of 111.7 to 112.3 nats, for three seeds, on the test tenth of 5,000 MNIST
digits. The KL term is 23 of them.

It shows a loss with named parts, a weight that follows the step, and images in TensorBoard.

    python train.py -c recipes/vae.yaml data.path=mnist.csv.gz
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import TensorDataset, random_split

from engine import Section, Select, SupervisedTask
from tasks._files.config import FilesConfig
from tasks._files.pixels import Pixels, read_pixels


class Model(Section):
    hidden: PositiveInt = 400
    latent: PositiveInt = 16
    annealing: float = Field(default=0.25, gt=0, le=1)
    """The share of the run's steps over which the KL term's weight rises to 1."""


class VaeConfig(FilesConfig):
    data: Pixels = Pixels()
    model: Model = Model()
    # val/loss would favour the first epochs, in which the KL term counts for less.
    select: Select = Select(metric="val/neg_elbo", mode="min")


class Autoencoder(nn.Module):
    def __init__(self, size: Model) -> None:
        super().__init__()
        hidden, latent = size.hidden, size.latent
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, hidden),
            nn.ReLU(),
            nn.Linear(hidden, 784),
            nn.Unflatten(1, (1, 28, 28)),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


class Vae(SupervisedTask):
    config: VaeConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    def load_data(self) -> dict[str, Any]:
        images = read_pixels(self.config.data)
        if self.config.data.rules > 1:  # A copy of a training image would flatter the test.
            _, first = np.unique(images.numpy(), axis=0, return_index=True)
            images = images[np.sort(first)]
        fixed = torch.Generator().manual_seed(0)  # the same split for every seed
        train, val, test = random_split(TensorDataset(images, images), [0.8, 0.1, 0.1], fixed)
        self.examples = images[list(val.indices[:18])]
        return {"train": train, "val": val, "test": test}

    def build_model(self) -> nn.Module:
        return Autoencoder(self.config.model)

    def loss(self, outputs: tuple[Tensor, Tensor, Tensor], targets: Tensor) -> dict[str, Any]:
        logits, mean, log_variance = outputs
        errors = binary_cross_entropy_with_logits(logits, targets, reduction="none")
        reconstruction = errors.flatten(1).sum(1)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        # The weight is a function of the step, so it has no state to save.
        weight = min(1.0, self.run.step / (self.config.model.annealing * self.run.total_steps))
        return {
            "loss": reconstruction + weight * kl,  # this is minimised, and the rest is logged
            "neg_elbo": reconstruction + kl,
            "reconstruction": reconstruction,
            "kl": kl,
            "kl_weight": weight,
        }

    def after_validation(self, model: Any, metrics: Mapping[str, float]) -> None:
        fixed = torch.Generator().manual_seed(0)  # the same codes in every epoch
        codes = torch.randn(64, self.config.model.latent, generator=fixed)
        self.run.log_image("samples", model.decoder(codes.to(self.run.device)).sigmoid())
        rebuilt = self.infer(model, self.examples)[0].sigmoid()
        pairs = torch.stack([self.examples, rebuilt], dim=1).flatten(0, 1)
        self.run.log_image("reconstructions", pairs)
