"""The starter task with an optimizer for each layer, and two updates with noise in a step."""

import torch

from tasks.starter import Starter


class CustomStep(Starter):
    def build_optimizer(self, model):
        return {
            "first": super().build_optimizer(model[0]),
            "last": super().build_optimizer(model[2]),
        }

    def train_step(self, step):
        def noisy_loss(model, inputs, targets):
            return self.loss(model(inputs + 0.01 * torch.randn_like(inputs)), targets)

        step.update(noisy_loss, "first")
        step.update(noisy_loss, "last")
