"""The modules of `dk.nn`, against torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import dvdp_kernels as dk
from dvdp_kernels.ops import convolution

LAYERS = {"Conv2d": (16, 32, 3, 1, 1), "Linear": (16, 32), "GroupNorm": (4, 16)}
each_layer = pytest.mark.parametrize("name", LAYERS)


def pair(name, *arguments, **options):
    """Ours and torch's, each made from the same seed."""
    layers = []
    for home in (dk.nn, nn):
        torch.manual_seed(0)
        layers.append(getattr(home, name)(*arguments or LAYERS[name], **options))
    if name == "GroupNorm":
        for ours, theirs in zip(*(layer.parameters() for layer in layers), strict=True):
            theirs.data.copy_(ours.data.normal_())
    return layers


def image():
    return torch.randn(2, 16, 5, 16).to(memory_format=torch.channels_last)


def assert_alike(ours, theirs, x, tolerance=1e-5):
    results = []
    for layer in (ours, theirs):
        leaves = [x.detach().requires_grad_(), *layer.parameters()]
        y = layer(leaves[0])
        grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
        results.append([y, *torch.autograd.grad(y, leaves, grad)])
    for found, wanted in zip(*results, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert (found.double() - wanted).norm() <= tolerance * wanted.double().norm()
    (y, *_), (expected, *_) = results
    assert y.is_contiguous() == expected.is_contiguous()
    assert (
        y.dim() != 4
        or len({t.is_contiguous(memory_format=torch.channels_last) for t in (y, expected)}) == 1
    )


@each_layer
def test_has_torchs_parameters_and_runs_our_kernels(name):
    ours, theirs = pair(name)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert_alike(copy.deepcopy(ours), theirs, image())
    has_kernel = name == "GroupNorm" or convolution.kernel_for(torch.float32) is not None
    assert (
        isinstance(ours(image()).grad_fn, torch.autograd.function.BackwardCFunction) == has_kernel
    )
    with dk.use_backend("reference"):
        assert_alike(ours, theirs, image(), 0)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    geometry=st.tuples(st.sampled_from([1, 3, 3, 2, (1, 3)]), st.sampled_from([1, 1, 2, (2, 1)])),
    padding=st.sampled_from([1, 1, 0, (0, 1), "same", "valid"]),
    other=st.sampled_from(
        [{}, {}, {"bias": False}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "circular"}]
    ),
    layout=st.sampled_from([lambda x: x, lambda x: x, torch.Tensor.contiguous, lambda x: x[0]]),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_convolution(geometry, padding, other, layout):
    padding = 1 if padding == "same" and geometry[1] != 1 else padding
    x = torch.randn(2, 32, 7, 6).to(memory_format=torch.channels_last)
    assert_alike(*pair("Conv2d", 32, 32, *geometry, padding, **other), layout(x))


@pytest.mark.parametrize("shape", [(16,), (0, 16), (3, 16), (2, 3, 16)])
@pytest.mark.parametrize(("outputs", "bias"), [(32, True), (32, False), (5, True)])
def test_any_linear_layer(shape, outputs, bias):
    assert_alike(*pair("Linear", 16, outputs, bias), torch.randn(shape))


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_leaves_small_contiguous_gradients_to_torch(affine):
    layers = pair("GroupNorm", affine=affine)
    assert_alike(*layers, image())
    for x in (image().contiguous(), torch.randn(4, 16), torch.randn(2, 16, 7)):
        assert_alike(*layers, x, 0)
        with torch.no_grad():
            torch.testing.assert_close(*(layer(x) for layer in layers))
    assert_alike(*layers, large := torch.randn(1, 16, 128, 128))
    assert isinstance(
        layers[0](large.requires_grad_()).grad_fn, torch.autograd.function.BackwardCFunction
    )


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_autocast(name, dtype):
    layers = pair(name)
    if dtype.itemsize == 2:
        with torch.autocast("cpu", dtype):
            for x in (image(), image().to(dtype)):
                assert_alike(*layers, x, 2e-2)
    assert_alike(*(layer.to(dtype) for layer in layers), image().to(dtype), 2e-2)


@each_layer
def test_refuses_what_torch_refuses(name):
    ours, _ = pair(name)
    stored = copy.deepcopy(ours).to(torch.float8_e4m3fn)
    for layer, x in ((ours, image().double()), (ours, image()[:, :8, :, :8]), (stored, image())):
        with pytest.raises(RuntimeError):
            layer(x)


@each_layer
@pytest.mark.parametrize(
    "change", [parametrizations.spectral_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_pruned_and_parametrised(name, change):
    layers = pair(name)
    for layer in layers:
        torch.manual_seed(0)
        change(layer)
    assert_alike(*layers, image())
    torch.testing.assert_close(*(layer.state_dict() for layer in layers), atol=0, rtol=0)


@each_layer
def test_subclasses_meta_and_vmap(name):
    class Marked(torch.Tensor):
        pass

    (ours, theirs), x = pair(name), image()
    assert type(y := ours(x.as_subclass(Marked))) is Marked
    assert torch.equal(y, theirs(x))
    torch.testing.assert_close(torch.vmap(ours)(x.contiguous()[None])[0], theirs(x))
    assert ours.to("meta")(x.to("meta")).shape == y.shape


class Stack(nn.Module):
    def __init__(self, **fused):
        super().__init__()
        self.layers, self.fused = nn.ModuleList(pair(name)[0] for name in LAYERS), fused

    def forward(self, x):
        conv, linear, norm = self.layers
        return linear(conv(norm(x, **self.fused)))


def test_group_norm_takes_the_ops_keywords():
    (ours, theirs), x, (scale, shift) = pair("GroupNorm"), image(), torch.randn(2, 2, 16)
    expected = F.silu(theirs(x) * (1 + scale[..., None, None]) + shift[..., None, None])
    for given_x in (x, x.contiguous()):
        torch.testing.assert_close(ours(given_x, silu=True, scale=scale, shift=shift), expected)


@pytest.mark.parametrize("fused", [{}, {"silu": True}])
def test_compilers_and_exporters(fused):
    model, x, graphs = Stack(**fused), image(), []
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))
    assert ("dvdp_kernels" in graphs[0].code) == bool(fused)
    for strict in (False, True):
        exported = torch.export.export(model, (x,), strict=strict).module()
        assert "ops.dvdp_kernels" not in exported.code
        torch.testing.assert_close(exported(x), model(x))


def test_onnx_export():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    model, x = Stack(silu=True).eval(), image()
    (y,) = torch.onnx.export(model, (x,), dynamo=True, verbose=False)(x)
    torch.testing.assert_close(y, model(x))
