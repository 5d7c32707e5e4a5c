import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import dvdp
import dvdp_kernels as dk
from dvdp import Process
from gaussian import SIDE, down_matrix, marginal, wavy_model

TIMES = torch.tensor([1000, 1, 301, 300, 601, 600])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def batch(count=6, seed=0, dtype=torch.float64):
    return torch.randn(count, 1, SIDE, SIDE, generator=seeded(seed), dtype=dtype)


def dense_pair(process, image, noise, t):
    stage = sum(t > point for point in process.turning_points)
    (a, b), down = marginal(process, stage, t), down_matrix(SIDE, stage)
    eps, small = down @ noise.flatten(), down @ image.flatten()
    v = 2**stage * a @ down.T @ eps - b @ small / 2**stage
    shape = (1, 1, SIDE >> stage, SIDE >> stage)
    u = a @ image.flatten() + b @ eps
    return u.view(shape), (v if process.prediction == "v" else eps).view(shape)


@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize("t", TIMES.tolist())
def test_diffuse_against_dense_matrices(t, prediction):
    process, image, noise = Process(prediction=prediction), batch(1), batch(1, 1)
    assert_close(process.diffuse(image, t, noise=noise), dense_pair(process, image, noise, t))


@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize("times", [TIMES, torch.tensor([301, 350, 400, 450, 500, 600])])
def test_loss_against_dense_matrices(times, prediction):
    process, images, noise = Process(prediction=prediction), batch(), batch(seed=1)
    gains = torch.linspace(0.5, 2, 6, dtype=torch.float64).requires_grad_()

    def model(u, t, gain):
        return gain.view(-1, 1, 1, 1) * wavy_model(u, t)

    expected = []
    for image, z, t, gain in zip(images, noise, times, gains, strict=True):
        u, target = dense_pair(process, image, z, int(t))
        expected.append((model(u, t - 1, gain) - target).square().mean())
    expected = torch.stack(expected)

    options = {"t": times, "noise": noise, "gain": gains}
    assert_close(process.loss(model, images, reduction="none", **options), expected)
    loss = process.loss(model, images, **options)
    assert_close(loss, expected.mean())
    assert_close(torch.autograd.grad(loss, gains), torch.autograd.grad(expected.mean(), gains))


@pytest.mark.parametrize("prediction", ["eps", "v"])
def test_the_smallest_stage_may_have_odd_sides(prediction):
    process, images, noise = Process(prediction=prediction), batch(), batch(seed=1)
    whole = process.diffuse(images, 700, noise=noise)
    part = process.diffuse(images[..., :4], 700, noise=noise[..., :4])
    assert_close(part, tuple(x[..., :1] for x in whole))

    def sample(noise):
        model, options = (
            lambda u, t: torch.sin(u),
            {"steps": 12, "seed": 0, "callback": states.append},
        )
        shape = (2, 1, 4 * noise.shape[2], 4 * noise.shape[3])
        assert process.sample(model, shape, sampler="dpm++", noise=noise, **options).shape == shape
        return [state.u for state in states if state.stage == 2][-1]

    states = []
    assert_close(sample(noise[:2, :, :7, :5]), sample(noise[:2])[..., :7, :5])
    assert process.sample(wavy_model, (2, 1, 28, 20), steps=6).shape == (2, 1, 28, 20)


def test_a_mixed_batch_splits_its_conditioning_and_its_noise():
    calls = []

    def model(u, t, words, extra, scale):
        calls.append((u.shape[-1], t.tolist(), words, extra["row"].tolist(), scale))
        return 0 * u

    options = {"words": list("abcdef"), "extra": {"row": torch.arange(6)}, "scale": 2}
    key = dk.noise_key(3)
    losses = Process().loss(model, batch(), t=TIMES, key=key, reduction="none", **options)
    assert calls == [
        (8, [0, 299], ["b", "d"], [1, 3], 2),
        (4, [300, 599], ["c", "f"], [2, 5], 2),
        (2, [999, 600], ["a", "e"], [0, 4], 2),
    ]
    for row, t in enumerate(TIMES):
        _, eps = Process().diffuse(batch(1), t, key=dk.noise_key(3, first=row))
        assert_close(losses[row], eps.square().mean())


def test_training_draws_the_stage_uniformly_and_then_the_time():
    process, generator = Process((10, 30)), seeded()
    draws = [process.draw_times(50, generator=generator) for _ in range(900)]
    for stage, times in enumerate([range(1, 11), range(11, 31), range(31, 1001)]):
        drawn = [t for t, found in draws if found == stage]
        assert len(drawn) == pytest.approx(300, abs=45)
        assert torch.cat(drawn).unique().tolist() == list(times)


def test_a_generator_decides_everything():
    state = torch.get_rng_state()
    losses = [Process().loss(wavy_model, batch(), generator=seeded(seed)) for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("prediction", ["eps", "v"])
def test_loss_of_a_given_stage_is_one_graph(prediction):
    process, images = Process(prediction=prediction), batch(dtype=torch.float32)
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def loss(images):
        return process.loss(wavy_model, images, stage=1)

    compiled = torch.compile(loss, backend=count, fullgraph=True)
    torch.manual_seed(0)
    found = [compiled(images) for _ in range(2)]
    torch.manual_seed(0)
    assert_close(found, [loss(images) for _ in range(2)])
    assert found[0] != found[1]
    assert len(graphs) == 1


@pytest.mark.gpu
def test_loss_of_a_given_stage_replays_with_new_noise():
    process, images = Process(prediction="v"), batch(dtype=torch.float32).cuda()
    process.loss(wavy_model, images, stage=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = process.loss(wavy_model, images, stage=1)
    losses = set()
    for _ in range(3):
        graph.replay()
        losses.add(loss.item())
    assert len(losses) == 3


@pytest.mark.gpu
def test_mixed_loss_on_a_gpu_with_a_cpu_generator():
    def loss(images):
        return Process().loss(wavy_model, images, t=TIMES, generator=seeded(), reduction="none")

    images = batch(dtype=torch.float32)
    assert_close(loss(images.cuda()).cpu(), loss(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"images": torch.zeros(6, 1, 8, 8, dtype=torch.uint8)}, TypeError, "floating-point"),
        ({"images": torch.zeros(6, 1, 8, 10)}, ValueError, "8 or 12"),
        ({"images": torch.zeros(8, 8)}, ValueError, "batch"),
        ({"images": torch.zeros(0, 1, 8, 8)}, ValueError, "empty"),
        ({"stage": 3}, ValueError, "between 0 and 2"),
        ({"stage": -1}, ValueError, "between 0 and 2"),
        ({"stage": 1.0}, TypeError, "integer"),
        ({"t": 0}, ValueError, "between 1 and 1000"),
        ({"t": 0.5}, TypeError, "integers"),
        ({"t": TIMES[:2]}, ValueError, r"\(6,\)"),
        ({"t": TIMES, "stage": 1}, RuntimeError, "between 301 and 600"),
        ({"noise": torch.zeros(6, 1, 4, 4), "stage": 0}, ValueError, "noise must have"),
        ({"reduction": "sum"}, ValueError, "mean, none"),
        ({"model": lambda u, t: u[:, :, :1]}, ValueError, "returned shape"),
        ({"model": lambda u, t: (u,)}, TypeError, "must return a tensor"),
    ],
)
def test_bad_arguments_name_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        Process().loss(**{"model": wavy_model, "images": batch(), **options})


def test_diffuse_refuses_times_of_several_sizes():
    with pytest.raises(ValueError, match="spans the stages"):
        Process().diffuse(batch(), TIMES)


def test_a_process_is_a_value():
    process = Process([300, 600], "v")
    assert process == Process((300, 600), "v") != Process((300, 600))
    assert len({process, copy.deepcopy(process), pickle.loads(pickle.dumps(process))}) == 1


def test_names_load_on_first_use():
    subprocess.run(
        [sys.executable, "-c", "import sys, dvdp; assert 'torch' not in sys.modules"], check=True
    )
    assert all(getattr(dvdp, name) is not None for name in dvdp.__all__)
    assert not hasattr(dvdp, "Proces")
