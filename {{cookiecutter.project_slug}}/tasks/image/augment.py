"""Augmentation of a whole batch at once, with its own random draw for each image.

torchvision's transforms make one draw for a batch, and a call for each image costs more than a
small model's step. The images may be on a GPU. The draws are the CPU's, so they are the same there.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tasks.image.config import Augment


def beside(images: Tensor, values: Tensor) -> Tensor:
    """Return CPU values on the images' device. A pinned copy does not wait for the GPU."""
    return values.pin_memory().to(images.device, non_blocking=True) if images.is_cuda else values


def augment_images(images: Tensor, config: Augment) -> Tensor:
    """uint8 [images, channels, side, side] -> the same."""
    if config == Augment(mixup=config.mixup):
        return images

    def draw(limit: float) -> Tensor:
        return (torch.rand(len(images)) * 2 - 1) * limit

    def for_each_image(values: Tensor) -> Tensor:
        return beside(images, values.view(-1, 1, 1, 1))

    if config.flip:
        images = torch.where(for_each_image(draw(1) < 0), images.flip(-1), images)
    pixels = images.float()
    if config.rotate or config.shift or config.zoom:
        angle, scale = draw(math.radians(config.rotate)), 1 + draw(config.zoom)
        cos, sin = angle.cos() / scale, angle.sin() / scale
        x, y = draw(2 * config.shift), draw(2 * config.shift)  # the grid's side is 2
        maps = torch.stack([cos, -sin, x, sin, cos, y], dim=1).view(-1, 2, 3)
        grid = functional.affine_grid(beside(images, maps), list(pixels.shape), align_corners=False)
        pixels = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    if config.contrast:
        mean = pixels.mean((1, 2, 3), keepdim=True)
        pixels = mean + (pixels - mean) * for_each_image(1 + draw(config.contrast))
    if config.brightness:
        pixels *= for_each_image(1 + draw(config.brightness))
    return pixels.round_().clamp_(0, 255).to(torch.uint8)


def mix_up(images: Tensor, shares: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Blend each image with its neighbour in the batch, and their class `shares` alike."""
    own = beside(images, torch.distributions.Beta(alpha, alpha).sample((len(images), 1)))
    pixels = images.float()
    pixels = pixels.roll(1, 0).lerp_(pixels, own[..., None, None])
    return pixels.round_().to(torch.uint8), shares.roll(1, 0).lerp_(shares, own)
