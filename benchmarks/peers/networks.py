"""The starter and image tasks' models, for peers that must not pay for importing our project."""

from torch import nn


def mlp(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 2))


def cnn(hidden: int, depth: int, dropout: float, side: int) -> nn.Module:
    model, widths = nn.Sequential(), [1, hidden, *[2 * hidden] * (depth - 1)]
    for before, after in zip(widths, widths[1:], strict=False):
        model.extend([nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)])
        if side >= 8:
            model.append(nn.MaxPool2d(2))
            side //= 2
        model.append(nn.ReLU())
    return model.extend([nn.Flatten(), nn.Dropout(dropout), nn.Linear(widths[-1] * side**2, 10)])
