"""The starter task with what NCCL refuses: transposed and sparse buffers, and sparse gradients."""

import torch
from torch import nn

from tasks.starter import Starter


class WithTables(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.table = layers, nn.Embedding(4, 2, sparse=True)
        self.register_buffer("transposed", torch.rand(2, 3).T)
        self.register_buffer("graph", torch.rand(2, 2).to_sparse(), persistent=False)

    def forward(self, points):
        quadrants = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
        mixed = torch.sparse.mm(self.graph, points.T).T + self.transposed.mean(0)
        return self.layers(mixed + self.table(quadrants))


class Irregular(Starter):
    def build_model(self):
        return WithTables(super().build_model())
