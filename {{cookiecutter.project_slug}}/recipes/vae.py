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
from torch.utils.data import Subset, TensorDataset, random_split

from engine import Section, Select, SupervisedTask
from tasks._files import splits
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
        data = self.config.data
        images, given = read_pixels(data)
        whole = TensorDataset(images, images)
        seed = splits.seed_of(self.config, data.rules)
        # A copy of a training image would flatter the test.
        _, first, copies = np.unique(images.numpy(), axis=0, return_index=True, return_inverse=True)
        if given is None:
            kept = np.sort(first) if data.rules > 1 else np.arange(len(images))
            generator = torch.Generator().manual_seed(seed)
            parts = random_split(Subset(whole, kept.tolist()), [0.8, 0.1, 0.1], generator)
            rows = {
                name: kept[list(part.indices)].tolist()
                for name, part in zip(splits.NAMES, parts, strict=True)
            }
        else:
            sides = splits.assign(given, copies.ravel(), None, 0.1, 0, seed)
            rows = splits.by_side(range(len(images)), sides)
        self.examples = images[rows["val"][:18]]
        return {name: Subset(whole, each) for name, each in rows.items()}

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
