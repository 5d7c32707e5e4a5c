"""The UNet's fast sampling path, against the same network called as a plain function."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dvdp import Guided, Process
from dvdp.unet.fast.twin import Twin
from unets import random_unet

PROCESS, SHAPE = Process((300, 600), "v"), (2, 3, 16, 32)
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def _no_tf32(either_convolution):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_as_plain(model, device, shape=SHAPE, tolerance=1e-4, **options):
    fast = PROCESS.sample(model, shape, steps=9, seed=1, **options)
    plain = PROCESS.sample(model.eval().__call__, shape, steps=9, seed=1, device=device, **options)
    assert (fast - plain).norm() < tolerance * plain.norm()
    return fast


def test_the_fast_path_is_the_default(device, monkeypatch):
    unet, calls, embed = random_unet(dropout=0.5).to(device), [], Twin.embed
    assert_as_plain(unet, device)
    monkeypatch.setattr(Twin, "embed", lambda *a: calls.append(1) or embed(*a))
    PROCESS.sample(unet, SHAPE, steps=9)
    assert len(calls) == 1


def test_half_precision(device):
    unet = random_unet().to(device)
    exact = assert_as_plain(unet, device)
    with torch.autocast(device, torch.bfloat16):
        rounded = assert_as_plain(unet, device, tolerance=3e-2)
    assert 0 < (rounded - exact).norm() < 5e-2 * exact.norm()
    assert_as_plain(unet.bfloat16(), device, tolerance=3e-2)


def test_new_weights_sizes_and_modes_between_calls(device):
    unet = random_unet().to(device)
    before = assert_as_plain(unet, device)
    for parameter in unet.parameters():
        parameter.data.mul_(1.1)
    assert not torch.allclose(assert_as_plain(unet, device), before, atol=1e-2)
    unet.load_state_dict(random_unet().to(device).state_dict(), assign=True)
    with torch.inference_mode():
        assert torch.equal(assert_as_plain(unet, device), before)
    assert torch.equal(assert_as_plain(unet, device), before)
    assert_as_plain(unet, device, (1, 3, 32, 16))


def test_a_callback_may_change_the_weights_or_sample_too(device):
    unet = random_unet().to(device)

    def meddle(state):
        if state.step == 5 and not state.transition:
            PROCESS.sample(unet, SHAPE, steps=6)
            unet.head.weight.mul_(2)

    images = []
    for model in (unet, unet.__call__):
        unet.load_state_dict(random_unet().state_dict())
        images.append(PROCESS.sample(model, SHAPE, steps=9, seed=1, device=device, callback=meddle))
    torch.testing.assert_close(*images, rtol=0, atol=1e-3)


def test_labels_and_guidance(device):
    unet = random_unet(classes=3).to(device)
    assert_as_plain(unet, device)
    for model in (unet, Guided(unet, 2.0), Guided(unet, 3.0)):
        for labels in ([0, 1], [2, 2]):
            assert_as_plain(model, device, labels=torch.tensor(labels))


def test_one_channel_down_to_one_pixel(device):
    assert_as_plain(random_unet(channels=1).to(device), device, (1, 1, 16, 16))


def test_threads_share_a_model(device):
    unet = random_unet().to(device)

    def sample(seed):
        return PROCESS.sample(unet, SHAPE, steps=9, seed=seed)

    expected = [sample(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(sample, range(3))), expected, rtol=0, atol=1e-4)


def test_a_hook_sees_every_step(device):
    unet, calls = random_unet().to(device), []
    PROCESS.sample(unet, SHAPE, steps=9)
    unet.middle[0].register_forward_hook(lambda *_: calls.append(1))
    PROCESS.sample(unet, SHAPE, steps=9)
    assert len(calls) == 9


def test_nothing_outlives_the_model(device):
    unet = random_unet().to(device)
    PROCESS.sample(unet, SHAPE, steps=9)
    copy.deepcopy(unet)
    weight = weakref.ref(unet.stem.weight)
    del unet
    gc.collect()
    assert weight() is None
