"""A .pt2 file runs on the device that it is moved to. The card is the stand-in of fake_cuda.py."""

import multiprocessing

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export.passes import move_to_device_pass

import fake_cuda
from engine.export import formats
from engine.export.cases import Case


class MakesTensors(nn.Module):
    """Has each way in which a trace comes to name the CPU."""

    def __init__(self):
        super().__init__()
        self.layer, self.neither_parameter_nor_buffer = nn.Linear(4, 4), torch.rand(4)

    def forward(self, x):
        positions = torch.arange(x.shape[0], device=x.device)
        written = torch.zeros(x.shape[0], 4, device=x.device)
        written[:, :2] = x[:, 2:]
        with torch.no_grad():
            inner = x + torch.ones(4, device=x.device)
        y = self.layer(x) + written + inner + self.neither_parameter_nor_buffer.to(x.device)
        with torch.no_grad():
            without_operands = torch.linspace(0, 1, 4, device=x.device)
        y = y + without_operands + torch.tensor([1.0, 2, 3, 4], device=x.device)
        y = y + positions[:, None].to(x.device, torch.float32) + x.double().float()
        return y + torch.ones_like(x, device=x.device) + x.new_ones(4), positions


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "strict"])
def exported(request, tmp_path_factory):
    model, path = MakesTensors(), tmp_path_factory.mktemp("export") / "model.pt2"
    case = Case("five", {"input": torch.rand(5, 4)}, {})
    formats.trace_pt2(model, case, ({0: Dim.AUTO},), request.param).save(path, {})
    return model, path


def test_the_module_gives_the_models_outputs_on_a_card(exported):
    model, path = exported
    module, x = torch.export.load(path).module(), torch.rand(3, 4)
    expected = model(x)
    torch.testing.assert_close(module(x), expected)

    def on_the_card():
        fake_cuda.install()
        with torch.no_grad():
            found = module.to("cuda:0")(x.to("cuda:0"))
        assert all(each.is_cuda for each in found)
        torch.testing.assert_close([each.cpu() for each in found], list(expected))

    (child := multiprocessing.get_context("fork").Process(target=on_the_card)).start()
    child.join()
    assert child.exitcode == 0


def test_torchs_own_pass_moves_it_too(exported):
    module = move_to_device_pass(torch.export.load(exported[1]), "meta").module()
    assert all(each.is_meta for each in module(torch.rand(3, 4, device="meta")))
