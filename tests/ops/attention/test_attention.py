"""Attention, against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dvdp_kernels.ops import attention
from dvdp_kernels.runtime import cpu


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def by_torch(*parts):
    query, key, value = (part.transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("kernel", range(cpu.AVX2, cpu.instruction_set() + 1))
@pytest.mark.usefixtures("same_threads_afterwards")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(4, 300), st.integers(1, 300), st.integers(1, 3)),
    depth=st.sampled_from([5, 8, 40, 64, 77]),
    spread=st.sampled_from([0.125, 1.0, 32.0]),
    threads=st.integers(2, 7),
)
def test_attention_is_as_accurate_as_torchs(kernel, sizes, depth, spread, threads):
    samples, queries, keys, heads = sizes
    torch.manual_seed(sum(sizes))
    dtype = torch.bfloat16 if kernel == cpu.AVX512_BF16 else torch.float32

    def draw(*shape):  # On a grid, or among few queries one score's rounding would decide by luck.
        return (torch.randn(shape).mul(32).round() * (spread / 32)).to(dtype)

    query = draw(samples, heads, queries, depth).transpose(1, 2)
    parts = query, *draw(samples, keys, 2, heads, depth).unbind(2)
    exact, found = by_torch(*(t.double() for t in parts)), attention.cpu.attend(kernel, *parts)
    assert error(found, exact) <= 3 * error(by_torch(*parts), exact) + torch.finfo(dtype).eps
    torch.set_num_threads(threads)
    for part in parts:
        part[:-1] = torch.nan
    again = attention.cpu.attend(kernel, *parts)
    assert torch.equal(again[-1], found[-1])
    assert again[:-1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_half_precision(dtype, needs_gradient):
    qkv = torch.randn(2, 50, 3, 2, 24).to(dtype).requires_grad_(needs_gradient)
    found = attention.attend(qkv)
    assert (found.dtype, found.requires_grad) == (dtype, needs_gradient)
    assert (
        error(found.detach(), by_torch(*qkv.detach().double().unbind(2))) < torch.finfo(dtype).eps
    )


def test_attention_leaves_to_torch_what_it_cannot_do():
    qkv = torch.randn(1, 32, 3, 2, 32)
    for other in (qkv[:0], qkv.double(), qkv.clone().requires_grad_()):
        assert torch.equal(attention.attend(other), by_torch(*other.unbind(2)))
    query, key, value = qkv.unbind(2)
    for parts in ((query, key, value[..., :8]), (query.expand(2, -1, -1, -1), key, value)):
        assert torch.equal(attention.attend_to(*parts), by_torch(*parts))
