import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import dvdp_kernels as dk
from dvdp import SAMPLERS, Process
from gaussian import wavy_model

SHAPE = (3, 2, 8, 16)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.dropout = nn.Conv2d(2, 2, 3, padding=1), nn.Dropout(0.5)
        self.timesteps = []

    def forward(self, u, t):
        self.timesteps.append(t)
        return u + 0.1 * self.dropout(self.conv(u))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_image_depends_only_on_the_seed_and_its_index(sampler):
    def sample(first, count):
        shape = (count, *SHAPE[1:])
        return Process().sample(wavy_model, shape, sampler=sampler, steps=6, seed=5, first=first)

    whole = sample(0, 7)
    assert torch.pdist(whole.flatten(1)).min() > 1
    for batch in (1, 3, 4):  # 4 and 3 are also the shares of two ranks
        parts = [sample(first, min(batch, 7 - first)) for first in range(0, 7, batch)]
        assert_close(torch.cat(parts), whole, rtol=0, atol=1e-3)


def test_a_seed_covers_the_jump_noise_and_spares_the_global_generator():
    def sample(global_seed, seed):
        state = torch.manual_seed(global_seed).get_state()
        images = Process().sample(
            wavy_model, SHAPE, sampler="ddim", steps=4, seed=seed, noise=torch.ones(3, 2, 2, 4)
        )
        assert torch.equal(state, torch.get_rng_state()) == (seed is not None)
        return images

    assert torch.equal(sample(1, 0), sample(2, 0))
    assert not torch.equal(sample(1, 0), sample(1, 1))
    assert torch.equal(sample(1, None), sample(1, None))
    assert not torch.equal(sample(1, None), sample(2, None))


def test_a_list_gives_each_image_its_own_seed():
    batch = Process().sample(wavy_model, SHAPE, steps=4, seed=[7, 8, 9])
    alone = Process().sample(wavy_model, (1, *SHAPE[1:]), steps=4, seed=8)
    assert_close(batch[1:2], alone, rtol=0, atol=1e-3)


def test_callback_follows_each_step_and_transition():
    states = []
    images = Process().sample(wavy_model, SHAPE, steps=4, seed=0, callback=states.append)
    assert [(s.t, s.stage, s.step, s.transition, s.u.shape[-1]) for s in states] == [
        (800, 2, 1, False, 4),
        (600, 2, 2, False, 4),
        (600, 1, 2, True, 8),
        (300, 1, 3, False, 8),
        (300, 0, 3, True, 16),
        (0, 0, 4, False, 16),
    ]
    assert {state.steps for state in states} == {4}
    assert not torch.equal(states[0].u, states[1].u)  # a kept state is not overwritten
    assert torch.equal(states[-1].u, images)


def test_a_half_precision_model_leaves_the_schedule_alone():
    model = Convolution().bfloat16()
    images = Process().sample(model, SHAPE, steps=[1000, 999, 600, 300], seed=0)
    assert [t.tolist() for t in model.timesteps] == [[t] * 3 for t in (999, 998, 599, 299)]
    assert {t.dtype for t in model.timesteps} == {torch.int64}
    assert images.dtype == torch.float32
    assert images.abs().max() <= 1


def test_sampling_turns_dropout_off_and_on_again():
    model = Convolution()
    model.conv.eval()
    first, second = (Process().sample(model, SHAPE, steps=3, seed=0) for _ in range(2))
    assert torch.equal(first, second)
    assert not first.requires_grad
    assert (model.training, model.dropout.training, model.conv.training) == (True, True, False)


def test_conditioning_reaches_the_model():
    seen = []

    def model(u, t, *, prompt, strength):
        seen.append((prompt, strength))
        return u

    Process().sample(model, SHAPE, steps=3, prompt="a tulip", strength=2)
    assert seen == [("a tulip", 2)] * 3


def test_size_is_checked_before_the_first_call():
    model = Convolution()
    model.reduction = 4
    with pytest.raises(ValueError, match="multiples of 16, such as 32 or 48"):
        Process().sample(model, (1, 2, 40, 40))
    assert not model.timesteps
    assert Process().sample(model, (1, 2, 32, 48), steps=3).shape == (1, 2, 32, 48)


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_one_launch_per_move_and_no_host_read(sampler):
    process = Process()
    with Dispatched() as dispatched:
        process.sample(lambda u, t: u, SHAPE, sampler=sampler, steps=10, seed=0)
    ours = [name for name in dispatched.names if not name.startswith("aten::")]
    assert len(ours) == 1 + 10 + 2  # the starting noise, the steps and the transitions
    assert "aten::_local_scalar_dense" not in dispatched.names


@pytest.mark.gpu
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_gpu_gives_the_cpu_images_without_synchronising(sampler):
    options = {"sampler": sampler, "steps": 20, "seed": 0}
    process = Process(prediction="v")
    with dk.use_backend("reference"):
        expected = process.sample(wavy_model, SHAPE, **options)
    process.sample(wavy_model, SHAPE, device="cuda", **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        images = process.sample(wavy_model, SHAPE, device="cuda", **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(images.cpu(), expected, rtol=0, atol=1e-3)
