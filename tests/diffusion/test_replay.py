"""Whole steps from graphs, through the stand-in, against the same loop without them."""

import gc
import weakref
from dataclasses import dataclass, fields

import pytest
import torch
from torch import nn

import dvdp
from dvdp import Guided, Process, StepConfig, TrainStep
from dvdp.common import cuda_graphs
from dvdp.diffusion import loop, sampled
from dvdp.samplers import Step
from graph_stand_in import TORCH_VERSIONS, stand_in
from unets import random_unet

PROCESS, SHAPE = Process((300, 600)), (2, 3, 8, 8)


@pytest.fixture
def device():
    with stand_in(TORCH_VERSIONS[-1]) as device:
        yield device


class Keyed(nn.Module):
    """Somebody else's network, which offers itself for graphs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.gain, self.calls = nn.Conv2d(3, 3, 3, padding=1), 1.0, 0

    def graph_key(self):
        return self.gain or None

    def forward(self, u, t, words=None, more=None):
        self.calls += 1
        out = u + self.gain * self.conv(u) * (t / 1000).cos().view(-1, 1, 1, 1)
        if words is not None:
            out = out + words.mean(1)[..., None, None] + more["power"] * more["mask"]
        return out


def assert_as_eager(sample, times=2):
    with cuda_graphs.switched_off():
        expected = sample()
    found = [sample() for _ in range(times)]
    assert expected.isfinite().all()
    assert all(torch.equal(images, expected) for images in found)


@pytest.mark.parametrize("sampler", dvdp.SAMPLERS)
@pytest.mark.parametrize(
    ("process", "side", "seed"),
    [(PROCESS, 12, 3), (Process((500,), "flow", noise_schedule="flow"), 8, [4, 5])],
)
def test_each_step_is_one_replay_of_its_stages_graph(device, sampler, process, side, seed):
    model, shape = Keyed(), (2, 3, side, side)
    assert_as_eager(lambda: process.sample(model, shape, sampler=sampler, steps=9, seed=seed), 1)
    assert model.calls <= 9 + 4 * process.stages
    process.sample(model, shape, sampler=sampler, steps=9)
    model.calls = device.replays = 0
    assert_as_eager(lambda: process.sample(model, shape, sampler=sampler, steps=11, seed=9), 1)
    assert (model.calls, device.replays) == (11, 11)


def test_the_solver_runs_no_python_in_a_replay(device, monkeypatch):
    model = Keyed()
    expected = PROCESS.sample(model, SHAPE, steps=9, seed=0)
    monkeypatch.setattr(Step, "apply", None)
    assert torch.equal(PROCESS.sample(model, SHAPE, steps=9, seed=0), expected)


def test_inference_mode_comes_and_goes(device):
    unet = random_unet(multipliers=(1,), attention_levels=(), width=8).bfloat16()
    for mode in (True, False):
        with torch.inference_mode(mode):
            assert_as_eager(lambda: Process(()).sample(unet, SHAPE, steps=3, seed=0))


def test_weights_in_the_compute_dtype_are_read_in_place(device):
    unet = random_unet(multipliers=(1, 2), attention_levels=(), width=8)
    unet.to(torch.bfloat16, memory_format=torch.channels_last)
    for _ in range(2):
        assert_as_eager(lambda: Process(()).sample(unet, SHAPE, steps=3, seed=0), 1)
        for parameter in unet.parameters():
            parameter.detach().neg_()
    assert all(copy.dim() == 1 for copy in sampled._sessions[unet].snapshot.stand_ins.values())


def test_a_diverged_trajectory_leaves_nothing_behind(device):
    model = Keyed()
    PROCESS.sample(model, SHAPE, steps=9, noise=torch.full(SHAPE, torch.nan))
    assert_as_eager(lambda: PROCESS.sample(model, SHAPE, steps=9, seed=0), 1)


def test_conditioning_guidance_and_its_interval(device):
    model, words = Keyed(), torch.randn(2, 5, 3)
    more = {"mask": torch.rand(2, 1, 8, 8), "power": 0.5}
    guided = Guided(model, 3.0, {"words": torch.randn(1, 5, 3)}, interval=(150, 800))
    for _ in range(2):
        assert_as_eager(
            lambda: PROCESS.sample(guided, SHAPE, steps=12, seed=0, words=words, more=more), 1
        )
        for tensor in (words, more["mask"], guided.unconditional["words"]):
            tensor.neg_()
    assert device.replays >= 12


def test_the_unet_takes_all_its_conditioning(device):
    small = {"multipliers": (1,), "attention_levels": (), "width": 8, "head_channels": 8}
    unet = random_unet(classes=2, embedding_channels=3, hint_channels=1, **small)
    given = {"labels": torch.tensor([0, 1]), "embedding": torch.randn(2, 3)}
    given["hint"] = torch.rand(2, 1, 8, 8)
    guided, process = Guided(unet, 2.0, {"embedding": 0}), Process((500,), "v")
    found = process.sample(guided, SHAPE, steps=6, seed=0, **given)
    expected = process.sample(guided.eval().__call__, SHAPE, steps=6, seed=0, **given)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert device.replays == 4


def test_graphs_follow_the_key_the_weights_and_autocast(device):
    model = Keyed()

    def sample():
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.zeros(SHAPE), torch.zeros(2))  # leaves casts in autocast's cache
            return PROCESS.sample(model, SHAPE, steps=6, seed=0)

    changes = (
        lambda: model.conv.weight.data.mul_(2),
        lambda: setattr(model, "gain", 0.5),
        lambda: setattr(model.conv.weight, "data", -model.conv.weight.data),
    )
    assert_as_eager(sample)
    for change in changes:
        change()
        assert_as_eager(sample)
    model.gain, device.replays = 0, 0
    assert_as_eager(sample)
    assert not device.replays


def test_what_a_graph_cannot_hold_runs_eagerly(device, monkeypatch):
    model, more = Keyed(), {"mask": 1, "power": 1, "prompt": object()}
    PROCESS.sample(model, SHAPE, steps=6, words=torch.zeros(2, 1, 3), more=more)
    assert not device.replays
    monkeypatch.setattr(sampled, "_MOST_GRAPH_PIXELS", 32)
    assert_as_eager(
        lambda: PROCESS.sample(model, SHAPE, steps=[900, 600, 400, 300, 200, 100], seed=0)
    )
    assert device.replays == 1 + 3


@pytest.mark.parametrize("wrap", [dvdp.watcher, lambda callback: callback])
def test_a_callback_may_keep_or_edit_the_state_and_sample_too(device, wrap):
    model, more = Keyed(), {"mask": 0, "power": 0}

    def states():
        kept = []

        def callback(state):
            kept.append(state.u.mul_(0.9))
            if state.step == 5:
                PROCESS.sample(model, SHAPE, steps=9, words=torch.zeros(2, 1, 3), more=more)

        options = {"words": torch.ones(2, 1, 3), "more": more, "callback": wrap(callback)}
        PROCESS.sample(model, SHAPE, steps=9, seed=0, **options)
        return torch.cat([u.flatten() for u in kept])

    assert_as_eager(states)


@dataclass(frozen=True)
class Pulled(Step):
    goal: torch.Tensor
    pull: float

    def apply(self, u, model_out, history=None, *, key=None):
        return super().apply(u + self.pull * (self.goal - u), model_out, history, key=key)


def test_a_step_of_another_kind_brings_its_own_tensors_and_numbers(device):
    model, key = Keyed(), torch.tensor([1, 0])
    for goal in torch.randn(2, *SHAPE):
        moves = [
            Pulled(*(getattr(step, field.name) for field in fields(step)), goal, step.t / 2000)
            for step in Process(()).plan(steps=5)[1:]
        ]
        assert_as_eager(lambda moves=moves: loop.run(model, torch.ones(SHAPE), moves, key, {}), 1)
    assert device.replays == 3 + 4


def test_a_diffusers_model_gets_graphs_once_it_is_fused(device):
    unet, process = pytest.importorskip("tiny_diffusers").tiny_unet(), Process((500,), "v")
    process.sample(unet, SHAPE, steps=4)
    assert not device.replays
    dvdp.fuse(unet)
    assert_as_eager(lambda: process.sample(unet, SHAPE, steps=4, seed=0), 1)
    step = TrainStep(unet, process)
    assert all(step(torch.zeros(SHAPE), None, 0, 1e-3)[0].isfinite() for _ in range(2))
    assert device.replays == 2 + 1


def test_no_graph_outlives_its_model(device):
    model = Keyed()
    PROCESS.sample(model, SHAPE, steps=6)
    graphs = weakref.ref(sampled._sessions[model].graphs)
    del model
    gc.collect()
    assert graphs() is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_training_step_is_one_replay_for_as_long_as_the_key_holds(device, precision, monkeypatch):
    results = []
    for graphs in (False, None):
        step = TrainStep(Keyed(), PROCESS, StepConfig(precision, weight_decay=0.1, graphs=graphs))
        outcomes = []
        for number, step.model.gain in enumerate([1, 1, 1, 1, 2, 2, 2, 0, 0]):
            torch.manual_seed(number)
            images = torch.rand(SHAPE) * (torch.nan if number == 3 else 1)
            with monkeypatch.context() as patch:
                if graphs is None and number in (2, 3, 6):
                    patch.setattr(step._optimizer, "update", None)
                outcomes.append(step(images, None, 0, 1e-2 / (1 + number)))
        results.append((step.state_dict(), outcomes))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert device.replays == 5
