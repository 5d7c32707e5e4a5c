"""Graphs that live and die in any order: through the stand-in, and on a GPU if there is one."""

import gc
from contextlib import nullcontext

import pytest
import torch

from dvdp import Guided, Process, StepConfig, TrainStep
from dvdp.common import cuda_graphs
from dvdp.common.cuda_graphs import Graphs
from graph_stand_in import TORCH_VERSIONS, Fault, stand_in
from small_runs import assert_same_state, random_images, read_pngs, train_small
from tiny_features import dinov2, feature_cache, saved_dinov2  # noqa: F401
from unets import random_unet

CPU, PROCESS = torch.device("cpu"), Process((500,))
OLDEST, NEWEST = TORCH_VERSIONS[0], TORCH_VERSIONS[-1]


def captured(function, device=CPU):
    """A call that replays `function` of a 4×4 matrix."""
    graphs = Graphs(device)
    for _ in range(2):
        graphs(function, (torch.eye(4),))
    return lambda x: graphs(function, (x,))


def square(x):
    return x @ x


def test_a_replay_runs_no_python_and_a_capture_changes_nothing():
    calls, total = [], torch.zeros(4, 4)

    def add(x):
        calls.append(1)
        return total.add_(x) + torch.rand(4, 4)

    with stand_in(NEWEST):
        torch.manual_seed(0)
        found = captured(add)(3 * torch.eye(4))
    torch.manual_seed(0)
    assert torch.equal(found, 5 * torch.eye(4) + [torch.rand(4, 4) for _ in range(3)][-1])
    assert len(calls) == 2


@pytest.mark.parametrize(
    "read",
    [
        float,
        bool,
        torch.nonzero,
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: torch.tensor([1]),
    ],
)
def test_the_stand_in_refuses_the_host_during_a_capture(read):
    with stand_in(NEWEST), pytest.raises(Fault, match="host"):
        captured(lambda x: [read(x.sum()), x][1])


def test_the_stand_in_refuses_a_stale_address():
    layer = torch.nn.Linear(4, 4).requires_grad_(False)
    with stand_in(NEWEST):
        replay = captured(layer)
        layer.weight.data = layer.weight.clone()
        with pytest.raises(Fault, match="stale address"):
            replay(torch.eye(4))


def test_a_result_lasts_until_the_next_call():
    with stand_in(NEWEST):
        graphs = Graphs(CPU)
        results = [graphs(square, (torch.eye(n),)) for n in (2, 3, 2, 3)]
    assert results[2].isnan().all()
    assert torch.equal(results[3], torch.eye(3))


def test_garbage_graphs_wait_for_the_end_of_a_capture():
    def litter(x):
        junk = [[] for _ in range(5000)]  # enough to start the collector
        return x + len(junk)

    with stand_in(NEWEST):
        graphs, cycle = Graphs(CPU), [captured(square)]
        graphs(litter, (torch.eye(4),))
        gc.collect()
        cycle = [cycle.pop()]
        cycle.append(cycle)
        del cycle
        assert torch.equal(graphs(litter, (torch.eye(4),)), torch.eye(4) + 5000)
    assert gc.isenabled()


@pytest.mark.parametrize("version", TORCH_VERSIONS)
def test_a_shared_workspace_is_caught_at_the_first_preview(version, tmp_path, monkeypatch):
    outcome = pytest.raises(Fault, match="workspace") if version >= (2, 12) else nullcontext()
    monkeypatch.setattr(cuda_graphs, "_own_workspaces", nullcontext)
    with stand_in(version) as device, outcome:
        train_small(random_images(8), tmp_path, steps=5, preview_every=4)
    assert device.replays


@pytest.mark.parametrize("version", TORCH_VERSIONS)
@pytest.mark.parametrize("survivor", range(3))
def test_graphs_die_in_any_order(version, survivor):
    with stand_in(version) as device:
        replay = [captured(square) for _ in range(3)][survivor]
        device.clear_workspaces()
        assert torch.equal(replay(2 * torch.eye(4)), 4 * torch.eye(4))


@pytest.mark.parametrize(
    ("version", "either_convolution"),
    [(OLDEST, "torch"), (NEWEST, "fused")],
    indirect=["either_convolution"],
)
def test_train_preview_evaluate_and_resume(version, either_convolution, dinov2, tmp_path):  # noqa: F811
    settings = {"precision": "bf16", "dropout": 0.1, "preview_every": 4, "preview_count": 2}
    settings |= {"eval_every": 6, "eval_count": 4, "eval_features": dinov2}
    data, replayed, eager = random_images(8), tmp_path / "replayed", tmp_path / "eager"
    with stand_in(version) as device:
        train_small(data, replayed, steps=8, **settings)
        train_small(data, replayed, steps=12, resume=True, **settings)
        replays = device.replays
        with cuda_graphs.switched_off():
            train_small(data, eager, steps=12, **settings)
    assert device.replays == replays > 12
    assert_same_state(replayed, eager)
    assert (read_pngs(replayed / "previews") == read_pngs(eager / "previews")).all()
    scores = [(run / "evaluations.jsonl").read_text().splitlines() for run in (replayed, eager)]
    assert scores[0][::2] == scores[1] != []


@pytest.mark.parametrize("either_convolution", ["torch", "fused"], indirect=True)
def test_two_networks_are_sampled_in_turn(either_convolution):
    small = {"multipliers": (1, 2), "attention_levels": ()}
    networks = [random_unet(**small), Guided(random_unet(classes=3, **small), 2.0)]
    conditioning = [{}, {"labels": torch.tensor([0, 2])}]

    def sample(index, count=2):
        with torch.autocast("cpu", torch.bfloat16):
            return PROCESS.sample(
                networks[index], (count, 3, 8, 8), steps=5, seed=0, **conditioning[index]
            )

    with stand_in(NEWEST) as device:
        with cuda_graphs.switched_off():
            expected = [sample(0), sample(1)]
        for index in (0, 1, 0, 1):
            assert torch.equal(sample(index), expected[index])
        sample(0, count=1)  # drops that network's graphs
        assert torch.equal(sample(1), expected[1])
        networks[1].model.head.weight.data = 2 * networks[1].model.head.weight.data
        assert not torch.equal(sample(1), expected[1])
    assert device.replays > 20


@pytest.mark.gpu
def test_training_outlives_other_graphs_and_torchs_workspaces():
    states, images = [], torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    for graphs in (None, False):
        step = TrainStep(random_unet().cuda(), PROCESS, StepConfig("bf16", graphs=graphs))
        for number in range(8):
            torch.manual_seed(number)
            step(images, None, number % 2, 1e-4)
            with torch.autocast("cuda", torch.bfloat16):
                PROCESS.sample(random_unet().cuda(), (2, 3, 16, 16), steps=4)
            torch._C._cuda_clearCublasWorkspaces()  # at least what torch 2.12 does by itself
            torch.cuda.empty_cache()
        state = step.state_dict()
        states.append(torch.cat([state[n].flatten() for n in state if n.startswith("exp_avg.")]))
    assert (states[0] - states[1]).norm() < 1e-2 * states[1].norm()
