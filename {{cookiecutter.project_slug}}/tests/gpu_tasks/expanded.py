"""The starter task with an expanded tensor in each batch, which torch cannot pin as it is."""

import torch

from tasks.starter import Starter


class Expanded(Starter):
    def collate(self, samples):
        points, labels = super().collate(samples)
        return (points, torch.ones(1, 2).expand(len(points), 2)), labels

    def forward(self, model, inputs):
        return model(inputs[0] * inputs[1])
