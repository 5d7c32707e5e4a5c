"""Self-attention, against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dvdp_kernels.ops import attention
from dvdp_kernels.runtime import cpu


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def by_torch(qkv):
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("kernel", range(cpu.AVX2, cpu.instruction_set() + 1))
@pytest.mark.usefixtures("same_threads_afterwards")
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 3), st.integers(1, 8)),
    spread=st.sampled_from([0.1, 1.0, 30.0]),
    threads=st.integers(2, 7),
)
def test_attention_is_as_accurate_as_torchs(kernel, sizes, spread, threads):
    samples, tokens, heads, depth = sizes
    torch.manual_seed(sum(sizes))
    dtype = torch.bfloat16 if kernel == cpu.AVX512_BF16 else torch.float32
    qkv = (spread * torch.randn(samples, 16 * tokens, 3, heads, 16 * depth)).to(dtype)
    exact, found = by_torch(qkv.double()), attention.cpu.attend(kernel, qkv)
    assert error(found, exact) <= 3 * error(by_torch(qkv), exact) + torch.finfo(dtype).eps
    torch.set_num_threads(threads)
    qkv[:-1] = torch.nan
    again = attention.cpu.attend(kernel, qkv)
    assert torch.equal(again[-1], found[-1])
    assert again[:-1].isnan().all()


def test_attention_leaves_to_torch_what_it_cannot_do():
    qkv = torch.randn(1, 32, 3, 2, 32)
    for other in (qkv[:, :24], qkv[..., :8], qkv[:0], qkv.double(), qkv.clone().requires_grad_()):
        torch.testing.assert_close(attention.attend(other), by_torch(other), atol=0, rtol=0)
