"""The noise contract: Philox's known answers, the counter layout, and the statistics."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import dense
import dvdp_kernels as dk
from dvdp_kernels.ops.band import noise as philox

# Counter, key and output, from the known-answer vectors of Random123 (Salmon et al., 2011).
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def draw(shape, key=None, device="cpu"):
    return dk.subspace_update(torch.zeros(shape, device=device), (0, 0), (1, 1), key=key).cpu()


@pytest.mark.parametrize(("counter", "key", "answer"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, answer):
    assert dense.philox(counter, key) == answer
    words = philox.philox(torch.tensor(counter).unbind(), torch.tensor(key).unbind())
    assert [int(word) for word in words] == answer


@pytest.mark.parametrize("seed", [0, 2**32, 2**63 - 1, 2**64 - 1])
@pytest.mark.parametrize(("step", "first"), [(0, 0), (2**32 - 1, 2**32 - 2)])
def test_counter_layout(kernel_device, seed, step, first):
    shape = (4, 2, 4, 8)
    actual = draw(shape, dk.noise_key(seed, step=step, first=first), kernel_device)
    torch.testing.assert_close(
        actual.double(), dense.noise(shape, seed, step, first), rtol=0, atol=4e-6
    )


def test_extreme_bits_give_finite_normals():
    bits = torch.tensor([0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1])
    radius_bits, angle_bits = torch.cartesian_prod(bits, bits).unbind(1)
    actual = torch.stack(philox.box_muller(radius_bits, angle_bits), 1)
    expected = [dense.normals([r, a] * 2)[:2] for r in bits.tolist() for a in bits.tolist()]
    torch.testing.assert_close(actual, torch.tensor(expected), rtol=0, atol=4e-6)


# Steps at which seed 0 gives block 0 a first word of these bits, found by search.
EXTREME_STEPS = [(0x0, 748582185, 0), (0xFFFFFFFF, 1011797837, 1)]


@pytest.mark.parametrize(("bits", "step", "first"), EXTREME_STEPS)
def test_kernels_at_extreme_bits(kernel_device, bits, step, first):
    assert dense.philox([0, 0, step, first], [0, 0])[0] == bits
    actual = draw((1, 2, 2), dk.noise_key(0, step=step, first=first), kernel_device)
    expected = dense.noise((1, 2, 2), 0, step, first)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=4e-6)


def test_kernels_agree_over_a_million_values(native_device):
    shape, key = (4, 4, 256, 256), dk.noise_key(9)
    actual = draw(shape, key, native_device)
    torch.testing.assert_close(actual, philox.normal(key, shape), rtol=0, atol=5e-6)


def test_noise_is_standard_normal_and_uncorrelated(native_device):
    shape = (8, 4, 128, 128)
    z = draw(shape, dk.noise_key(0), native_device).double()
    assert stats.kstest(z.flatten().numpy(), "norm").pvalue > 1e-3
    others = [z.roll(shift, dim) for dim in range(4) for shift in (1, 2)]
    others += [
        draw(shape, key, native_device).double()
        for key in (dk.noise_key(1), dk.noise_key(2**32), dk.noise_key(0, step=1))
    ]
    for other in others:
        for power in (1, 2):
            correlation = np.corrcoef(z.flatten() ** power, other.flatten() ** power)[0, 1]
            assert abs(correlation) < 4.5 / math.sqrt(z.numel())


def test_jump_noise_is_pure_detail(native_device):
    x = torch.zeros(100_000, 1, 1, device=native_device)
    blocks = dk.upsample(x, 1.0, 1.0, key=dk.noise_key(0)).view(-1, 4).cpu()
    assert blocks.sum(1).abs().max() < 1e-5
    torch.testing.assert_close(blocks.T.cov(), torch.eye(4) - 0.25, rtol=0, atol=0.015)


def test_a_sample_does_not_depend_on_its_batch(backend_device):
    whole = draw((5, 2, 4, 4), dk.noise_key(7), backend_device)
    assert torch.equal(draw((2, 2, 4, 4), dk.noise_key(7, first=3), backend_device), whole[3:])
    listed = draw((3, 2, 4, 4), dk.noise_key([8, 7, 9]), backend_device)
    assert torch.equal(listed[1], whole[0])


def test_default_generator_supplies_keys(native_device):
    torch.manual_seed(0)
    first, second = (draw((2, 4, 4), device=native_device) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(draw((2, 4, 4), device=native_device), first)
    assert not torch.equal(first, second)


def test_generators_advance_and_leave_the_default_alone():
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(1)
    first, second = dk.noise_key(generator), dk.noise_key(generator)
    assert not torch.equal(first, second)
    assert torch.equal(dk.noise_key([generator.manual_seed(1), 4])[0], first)
    draw((1, 2, 2), first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"seed": 0, "step": -1}, ValueError, "step"),
        ({"seed": 0, "first": 2**32}, ValueError, "first"),
    ],
)
def test_bad_keys_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        dk.noise_key(**arguments)
