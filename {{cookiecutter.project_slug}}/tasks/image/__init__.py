"""Image classification: a small CNN, torchvision or timm, on a folder or a public data set."""

from tasks.image.task import ImageTask

__all__ = ["ImageTask"]
