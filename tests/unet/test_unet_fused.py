"""The UNet on the fused convolution, against the plain network in float64.

On a CPU the convolution is its reference, so that there the wiring is what is tested.
"""

import copy

import pytest
import torch

from conftest import CUDA
from dvdp.unet.fast.frozen import freeze
from dvdp.unet.fast.fused import FusedWeights, can_fuse
from dvdp.unet.fast.twin import Twin
from dvdp_kernels.ops import fused_conv
from unets import random_unet

SHAPES = [{}, {"channels": 5, "classes": 3, "multipliers": (1, 1, 3), "width": 48, "dropout": 0.2}]


@pytest.fixture
def device(backend_device, monkeypatch):
    if backend_device == "cpu":
        monkeypatch.setattr(fused_conv, "serves", lambda device, dtype: True)
    elif not fused_conv.serves(torch.device("cuda", 0), torch.bfloat16):
        pytest.skip("needs an sm_90 GPU, and the CUDA back end")
    return backend_device


def inputs(unet, device):
    u = torch.randn(3, unet.config.channels, 8, 12, device=device)
    return u, torch.tensor([0, 5, 999], device=device)


@pytest.mark.parametrize("backend_device", ["cpu", CUDA], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("changes", SHAPES)
@torch.no_grad()
def test_a_snapshot_gives_the_same_network(device, dtype, changes):
    unet = random_unet(**changes).to(device).eval()
    (u, t), weights = inputs(unet, device), freeze(unet, dtype)
    assert isinstance(weights, FusedWeights)
    for _ in range(2):
        found, exact = Twin(unet, weights)(u, t), copy.deepcopy(unet).double()(u.double(), t)
        assert (found - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()
        for parameter in unet.parameters():
            parameter.neg_()
        weights.refresh()


@pytest.mark.parametrize("changes", SHAPES)
def test_every_parameter_gets_its_gradient(device, changes):
    unet = random_unet(**changes).to(device)
    twin, (u, t) = copy.deepcopy(unet).double(), inputs(unet, device)
    grad = torch.randn_like(u)
    torch.manual_seed(1)
    Twin(unet, FusedWeights(torch.float16).use(unet))(u, t).backward(grad.half())
    torch.manual_seed(1)
    twin(u.double(), t).backward(grad.double())
    for (name, found), exact in zip(unet.named_parameters(), twin.parameters(), strict=True):
        assert (found.grad - exact.grad).norm() < 1e-2 * exact.grad.norm(), name


@pytest.mark.parametrize("backend_device", ["cpu"], indirect=True)
def test_other_networks_keep_the_plain_layers(device):
    assert can_fuse(random_unet(), torch.bfloat16)
    assert not can_fuse(random_unet(width=12, head_channels=12), torch.bfloat16)
