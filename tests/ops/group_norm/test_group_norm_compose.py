"""`group_norm` under torch's compilers and transforms."""

import shutil

import pytest
import torch
from test_group_norm import PARTS, assert_near, operands, unfused
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import dvdp_kernels as dk
import group_norm as benchmark
from dvdp_kernels.ops.group_norm.operands import Operands

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def fused(x, **parts):
    return dk.group_norm(x, 2, silu=True, return_sum=True, **parts)


def plain(x, **parts):
    return unfused(x, 2, silu=True, **parts)


def op_arguments(tensors, keep_sum):
    return (*[tensors.get(name) for name in Operands._fields], 2, 1e-5, True, 0.0, keep_sum)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("parts", [PARTS, ("x_bias", "scale")])
def test_opcheck(device, parts):
    tensors = operands((2, 8, 3, 4), device, parts, extra=2, planar="skip" not in parts)
    arguments = op_arguments(tensors, "skip" in parts)
    torch.library.opcheck(torch.ops.dvdp_kernels.group_norm.default, arguments)


def test_the_registered_ops_check_their_arguments():
    tensors = operands((2, 8, 3, 4), "cpu", ())
    x, arguments = tensors["x"].detach(), op_arguments(tensors, False)
    with pytest.raises(ValueError, match="weight"):
        torch.ops.dvdp_kernels.group_norm(*op_arguments(tensors | {"weight": torch.ones(1)}, False))
    with pytest.raises(ValueError, match="keep_sum"):
        torch.ops.dvdp_kernels.group_norm(*op_arguments(tensors | {"skip": x}, False))
    statistics = torch.ones(2, 2, 8)
    for bad in ((x[:1], None, statistics, 8), (x, None, statistics[:1], 8), (x, x, statistics, 9)):
        with pytest.raises(ValueError, match="not those of a forward call"):
            torch.ops.dvdp_kernels.group_norm_backward(*bad, *arguments)


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_compiles_whole_and_once(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(fused, backend=counter, fullgraph=True)
    tensors = operands((2, 8, 3, 4), device, PARTS, extra=2)
    for _ in range(2):
        tensors["scale"] = torch.randn_like(tensors["scale"]).requires_grad_()
        outcomes = []
        for function in (compiled, plain):
            y, total = function(**tensors)
            outcomes.append((y, *torch.autograd.grad((y * total).sum(), list(tensors.values()))))
        for actual, expected in zip(*outcomes, strict=True):
            assert_near(actual, expected, 2e-5)
    assert counter.frame_count == 1


def test_two_dropouts_in_one_graph_differ():
    def twice(x):
        return dk.group_norm(x, 2, dropout=0.5), dk.group_norm(x, 2, dropout=0.5)

    compiled = torch.compile(twice, backend="aot_eager", fullgraph=True)
    assert not torch.equal(*compiled(torch.randn(2, 8, 4, 4, requires_grad=True)))


def test_exports_with_a_free_batch_size():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return fused(x)[0]

    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Layer(), (torch.randn(2, 8, 3, 4),), dynamic_shapes=shapes)
    x = torch.randn(5, 8, 3, 4)
    assert_near(program.module()(x), plain(x)[0], 2e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_acts_on_the_convolution_alone(device):
    tensors = operands((2, 8, 3, 4), device, ("weight", "conv_weight"))
    with torch.autocast(device, torch.bfloat16):
        y, total = fused(**tensors)
        assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)
        assert fused(tensors["x"].bfloat16(), weight=tensors["weight"])[0].dtype == torch.bfloat16
    grads = [torch.autograd.grad(r.sum(), tensors["x"])[0] for r in (y, plain(**tensors)[0])]
    assert_near(*grads, 2e-2)


@pytest.mark.parametrize("parts", [(*PARTS, "conv_weight"), ("x_bias",)])
def test_first_and_second_derivatives_match_finite_differences(parts):
    tensors = operands((2, 4, 2, 2), "cpu", parts, torch.float64, extra=1)

    def function(*values):
        named = dict(zip(tensors, values, strict=True))
        return dk.group_norm(groups=2, silu=True, return_sum="skip" in parts, **named)

    values = tuple(tensors.values())
    assert torch.autograd.gradcheck(function, values, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f, x: torch.func.vmap(f)(torch.stack([x, x.sin()])),
        forward_mode,
    ],
    ids=["jvp", "grad", "vmap", "forward mode"],
)
def test_function_transforms(transform):
    tensors = {name: t.detach() for name, t in operands((2, 8, 3, 4), "cpu", extra=2).items()}
    x = tensors.pop("x").contiguous()
    actual, expected = (transform(lambda x, f=f: f(x, **tensors)[0], x) for f in (fused, plain))
    assert_near(actual, expected, 2e-5)


def test_the_page_shows_the_stored_timings(tmp_path):
    page = shutil.copy(benchmark.PAGE, tmp_path / "page.md")
    benchmark.write_tables(page)
    assert page.read_text() == benchmark.PAGE.read_text()


def test_the_benchmark_s_two_sides_agree():
    torch.manual_seed(0)
    inputs = torch.randn(2, 64, 4, 4), *torch.randn(2, 64), *torch.randn(2, 2, 64)
    torch.testing.assert_close(benchmark.fused(*inputs), benchmark.plain(*inputs))
