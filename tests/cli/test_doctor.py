import json
import sys

import pytest
import torch

import dvdp_kernels as dk
from dvdp.cli import doctor, main, trial
from dvdp.common import cuda_graphs
from dvdp_kernels import self_check
from dvdp_kernels.ops.adamw.operands import Step
from dvdp_kernels.runtime import backends
from graph_stand_in import TORCH_VERSIONS, stand_in

FAMILIES = {"band ops", "group_norm", "adamw", "convolution", "attention", "fused convolution"}


def report(capsys, status, *options):
    assert main(["doctor", "--json", *options]) == status
    found = json.loads(capsys.readouterr().out)
    assert found["healthy"] == (status == 0)
    return found


def failed(found):
    return [name for name, check in found["checks"].items() if check["status"] == "failed"]


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(doctor, "trial_checks", lambda device: ())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_everything_works_or_has_a_reason(device, capsys):
    generator = torch.get_rng_state()
    found = report(capsys, 0, "--device", device)
    assert torch.equal(torch.get_rng_state(), generator)
    others = {"trial run", "graphs"} if device == "cuda" else {"trial run"}
    assert {name.partition(",")[0] for name in found["checks"]} == FAMILIES | others
    assert found["machine"]["packages"]["torch"] in torch.__version__
    for name, reason in dk.backend_status().items():
        check = found["checks"][f"band ops, {name}"]
        assert check["status"] == "ok" if reason is None else reason in check["reason"]
    assert found["checks"]["trial run, gradients"]["difference"] > 0


@pytest.mark.usefixtures("no_trial")
@pytest.mark.parametrize("outcome", [lambda: 0.5, lambda: float("nan"), lambda: 1 / 0])
def test_a_wrong_back_end_fails_and_the_rest_are_still_checked(capsys, monkeypatch, outcome):
    monkeypatch.setattr(self_check, "check_backend", lambda name: outcome() if name == "cpu" else 0)
    assert main(["doctor", "--device", "cpu"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert sum("FAILED" in line for line in lines) == 2
    assert lines[-1] == "FAILED: band ops, cpu"
    assert any(line.split()[:3] == ["adamw,", "cpu", "ok,"] for line in lines)


@pytest.mark.usefixtures("no_trial")
def test_a_missing_extension_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "dvdp_kernels._cpu", None)
    monkeypatch.setattr(backends, "_probe", backends._probe.__wrapped__)
    found = report(capsys, 1, "--device", "cpu")
    assert {name.partition(",")[0] for name in failed(found)} == FAMILIES - {"fused convolution"}
    assert all("was not built" in found["checks"][name]["reason"] for name in failed(found))


def test_a_wrong_update_shows_in_the_trial_too(capsys, monkeypatch):
    scalars = Step.scalars
    monkeypatch.setattr(Step, "scalars", lambda step: scalars(step._replace(lr=2 * step.lr)))
    assert {"adamw, cpu", "trial run, updates"} <= set(failed(report(capsys, 1, "--device", "cpu")))


def test_the_trial_finds_graphs_that_replay_on_old_inputs(monkeypatch):
    def passes():
        return all(c.run() <= c.tolerance for c in trial.trial_checks(torch.device("cpu")))

    def stale(graphs, function, tensors, *more, call=cuda_graphs.Graphs.__call__, **options):
        first = (
            vars(graphs).setdefault("first", {}).setdefault(cuda_graphs.kind_of(tensors), tensors)
        )
        return call(graphs, function, first, *more, **options)

    with stand_in(TORCH_VERSIONS[-1]) as device:
        assert passes()
        assert device.replays
        monkeypatch.setattr(cuda_graphs.Graphs, "__call__", stale)
        assert not passes()
