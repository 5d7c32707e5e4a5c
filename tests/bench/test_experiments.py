"""The script of the paper's experiments, at a scale of seconds. Nothing here is timed."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import dvdp
import experiments_report as report
from dvdp.training import loop as training_loop
from experiments import Experiments
from tiny_features import dinov2, feature_cache, saved_dinov2  # noqa: F401
from training import plan, variants
from training.jobs import Lab
from training.results import Results

NETWORK = {"size": 8, "width": 4, "multipliers": (1,), "head_channels": 4, "batch_size": 2}


def test_runs_resumes_and_reports(tmp_path, dinov2, monkeypatch):  # noqa: F811
    data, out = tmp_path / "noise.npy", tmp_path / "out"
    np.save(data, np.random.default_rng(0).integers(256, size=(16, 8, 8), dtype=np.uint8))
    scale = plan.Scale(NETWORK, 1, 4, 8, 56, dinov2, (3, 4, 5, 6), seeds=(0, 1), timed_steps=10)
    score, scored = Lab.score, []

    def interrupted(lab, trial):
        if len(scored) == 20:
            scored.append(None)
            raise KeyboardInterrupt
        scored.append(trial)
        return score(lab, trial)

    monkeypatch.setattr(Lab, "score", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Experiments([data], out, scale).run(1)
    Experiments([data], out, scale).run(1)

    results = Results.read(out / "results.json")
    assert Counter(filter(None, scored)) == Counter(list(results.scores))
    # A setting that did not reach the trainer would leave two arms with one result.
    runs = [dvdp.load_run(path).config for path in out.glob("noise/sdm-star-0")]
    assert [(run.lambda_min, run.noise_adaptation) for run in runs] == [(1, False)]
    kids = [results.scores[trial]["kid"] for trial in plan.ablation_trials(scale, "noise")]
    assert len(set(kids)) > len(kids) // 2
    assert "time to match DDPM" in (out / "report.md").read_text()

    with pytest.raises(ValueError, match="another scale"):
        Experiments([data], out, replace(scale, samples=5))
    np.save(data, np.zeros((16, 8, 8), np.uint8))
    with pytest.raises(ValueError, match="other images"):
        Experiments([data], out, scale).run(1)


def test_the_weighted_loss_has_the_gradient_of_the_eps_loss():
    torch.manual_seed(0)
    v, eps = dvdp.Process(prediction="v"), dvdp.Process()
    model = variants.WeightedLoss(dvdp.UNetConfig(1, 4, (1,), 1, (), 4), v)
    images, noise, t = torch.rand(2, 1, 8, 8), torch.randn(2, 1, 4, 4), torch.tensor([320, 500])

    def as_eps(u, steps):
        schedule = v.schedule
        signal, spread = (
            torch.tensor(g[1, t] / schedule.norm[1, t])
            for g in (2 * schedule.signal, schedule.noise)
        )
        output = dvdp.UNet.forward(model, u, steps)
        return variants.dk.reverse_step(
            u, output, spread.float().unbind(1), signal.float().unbind(1)
        )

    weighted, plain = (
        torch.autograd.grad(process.loss(network, images, t=t, noise=noise), model.head.weight)[0]
        for process, network in ((v, model), (eps, as_eps))
    )
    torch.testing.assert_close(weighted / weighted.norm(), plain / plain.norm())


def test_stages_are_drawn_by_their_shares():
    for arm, expected in (("stage-shares", [12, 12, 6]), ("dvdp", [10, 10, 10])):
        with variants.stage_draws(arm):
            stages = [training_loop.stage_of_step(0, step, 3) for step in range(30)]
        assert np.bincount(stages).tolist() == expected


def test_time_to_reach():
    curve = [(1, 10), (4, 6), (8, 7), (16, 2)]
    assert [report.time_to_reach(curve, goal) for goal in (11, 8, 6, 1)] == [1, 2, 4, None]


def test_a_share_of_time_is_worded_by_what_the_curve_shows():
    curve = [(1, 10), (4, 6)]
    shares = [report.share(curve, goal, 8) for goal in (11, 6, 5)]
    assert shares == ["12% or less", "50%", "not reached"]


def test_the_page_shows_the_stored_results(tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "page.md")
    report.write_tables(Results.read(report.RESULTS), page)
    assert page.read_text() == report.PAGE.read_text()
