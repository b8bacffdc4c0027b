"""Image classification: a small CNN or a torchvision model, on a folder or a public data set."""

from tasks.image.task import ImageTask

__all__ = ["ImageTask"]
