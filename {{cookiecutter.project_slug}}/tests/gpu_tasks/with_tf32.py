"""The starter task with TF32 turned on, which notes the rounding errors in each mode."""

import json

import torch

from tasks.starter import Starter

torch.backends.fp32_precision = "tf32"
ERRORS = {}


def error_of(operation, shapes, device):
    fixed = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=fixed).to(device) for shape in shapes]
    exact = operation(*[each.double() for each in operands])
    return ((operation(*operands) - exact).norm() / exact.norm()).item()


class WithTf32(Starter):
    def forward(self, model, inputs):
        ERRORS["training" if model.training else "evaluation"] = [
            error_of(torch.matmul, [(256, 256), (256, 256)], inputs.device),
            error_of(torch.conv2d, [(8, 64, 32, 32), (64, 64, 3, 3)], inputs.device),
        ]
        return model(inputs)

    def fit(self, run):
        metrics = super().fit(run)
        (run.dir / "seen.json").write_text(json.dumps(ERRORS))
        return metrics
