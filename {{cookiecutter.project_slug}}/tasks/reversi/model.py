"""The Q-network: [games, 2, 8, 8] -> for 64 squares and the pass, a value from -1 to 1."""

import itertools

import torch
from torch import Tensor, nn

from tasks.reversi.config import Model


class QNetwork(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.body, channels = nn.Sequential(), config.channels
        for inputs, outputs in itertools.pairwise([2, *[channels] * config.layers]):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            self.body.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.head: nn.Module = SquareHead(channels)
        if config.hidden:
            dense = nn.Linear(channels * 64, config.hidden)
            self.head = nn.Sequential(nn.Flatten(), dense, nn.ReLU(), nn.Linear(config.hidden, 65))

    def forward(self, planes: Tensor) -> Tensor:
        return torch.tanh(self.head(self.body(planes.float())))


class SquareHead(nn.Module):
    """The position's value, plus each square's advantage from that square's own channels.

    Every sample then trains weights that all moves share, so it learns from far fewer games.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.value, self.advantage = nn.Linear(channels, 1), nn.Linear(channels, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(65))

    def forward(self, features: Tensor) -> Tensor:
        squares = features.flatten(2).transpose(1, 2)
        advantages = nn.functional.pad(self.advantage(squares)[..., 0], (0, 1))
        values: Tensor = self.value(squares.mean(1)) + advantages + self.bias
        return values
