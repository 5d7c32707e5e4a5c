"""The Winograd kernels, against torch's convolution in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dvdp_kernels as dk
from dvdp_kernels import winograd

each_kernel = pytest.mark.parametrize("kernel", winograd._extension().KERNELS)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_kernel
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), *[st.integers(1, 8)] * 2, *[st.integers(1, 9)] * 2),
    adjoint=st.booleans(),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    weight_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_is_exact_on_small_integers(kernel, sizes, adjoint, layout, weight_dtype):
    samples, inputs, outputs, rows, columns = sizes
    torch.manual_seed(sum(sizes))
    weight = torch.randint(-2, 3, (16 * outputs, 16 * inputs, 3, 3)).double()
    filters = winograd.Filters(
        weight.to(weight_dtype, memory_format=layout), kernel, adjoint=adjoint
    )
    x = torch.randint(-3, 4, (samples, filters.inputs, 2 * rows, 2 * columns)).double()
    expected = (F.conv_transpose2d if adjoint else F.conv2d)(x, weight, padding=1)
    actual = filters(x.to(filters.dtype, memory_format=layout))
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(actual, expected.to(filters.dtype))


@each_kernel
def test_rounding_stays_near_that_of_a_direct_sum(kernel):
    torch.manual_seed(0)
    weight = torch.randn(64, 256, 3, 3)
    filters = winograd.Filters(weight, kernel)
    x = F.silu(torch.randn(2, 256, 16, 16)).to(filters.dtype)
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    direct = F.conv2d(x, weight.to(filters.dtype), padding=1)
    assert error(filters(x), exact) < 3 * error(direct, exact)


@each_kernel
def test_neither_the_batch_nor_the_threads_change_an_image(kernel, threads):
    torch.manual_seed(0)
    filters = winograd.Filters(torch.randn(192, 32, 3, 3), kernel)
    x = torch.randn(5, 32, 10, 14).to(filters.dtype)
    x[0], x[2] = torch.nan, torch.inf
    alone = filters(x[1:2])
    for count in (1, 3, 7):
        threads(count)
        assert torch.equal(filters(x)[1:2], alone)
    assert filters(x[:0]).shape == (0, 192, 10, 14)


@each_kernel
def test_what_does_not_fit_never_reaches_the_kernel(kernel):
    for shape in ((16, 3, 3, 3), (8, 16, 3, 3), (16, 16, 1, 1), (16, 16, 3)):
        with pytest.raises(ValueError, match="no Winograd kernel"):
            winograd.Filters(torch.zeros(shape), kernel)
    filters = winograd.Filters(torch.zeros(16, 16, 3, 3), kernel)
    x = torch.zeros(1, 16, 8, 8, dtype=filters.dtype)
    for bad in (x[..., :7], x[:, :8], x.half(), x.to("meta")):
        with pytest.raises(ValueError, match="do not fit"):
            filters(bad)


def test_the_reference_back_end_does_without_it():
    with dk.use_backend("reference"):
        assert winograd.kernel_for(torch.float32) is None


def test_the_fused_convolution_and_its_gradients():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 32, 8, 12), torch.randn(48, 32, 3, 3)
    grad, results = torch.randn(2, 48, 8, 12), []
    for dtype in (torch.float32, torch.float64):
        a, w = (tensor.to(dtype).requires_grad_() for tensor in (x.clone(), weight.clone()))
        if dtype == torch.float32:
            y = dk.group_norm(a, 4, silu=True, conv_weight=w)
        else:
            y = F.conv2d(F.silu(F.group_norm(a, 4)), w, padding=1)
        first = torch.autograd.grad(y, (a, w), grad.to(dtype), retain_graph=True)
        again = torch.autograd.grad(y, a, grad.to(dtype), create_graph=True)[0]
        results.append([y, *first, *torch.autograd.grad(again.square().sum(), w)])
    for actual, expected in zip(*results, strict=True):
        assert error(actual.detach(), expected.detach()) < 1e-5
