import json

import numpy as np
import pytest
import torch

import dvdp
from small_runs import assert_same_state, random_images, train_small


def validations(run):
    return [json.loads(line) for line in (run / "validation.jsonl").read_text().splitlines()]


class Echo(torch.nn.Module):
    """Returns its input, and learns nothing."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def forward(self, u, t):
        return u + 0 * self.unused


def test_each_stage_has_the_loss_of_the_held_out_images(tmp_path):
    np.save(tmp_path / "white.npy", np.full((1500, 8, 8, 3), 255, np.uint8))
    settings = {"val_data": tmp_path / "white.npy", "val_count": 1500, "val_every": 2}
    run = tmp_path / "run"
    train_small(random_images(4), run, model=Echo(), steps=3, prediction="eps", **settings)
    first, last = validations(run)
    assert (first.pop("step"), last.pop("step")) == (2, 3)
    assert first == last

    # The smaller stage is plain diffusion of an image of twos: u = (2 + σε) / sqrt(4 + σ²).
    sigma = np.sqrt(1 / np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)) - 1)
    sigma = 2 * sigma[500:] - sigma[499]
    norm = np.sqrt(4 + sigma**2)
    assert last["loss_stage_1"] == pytest.approx(
        np.mean(4 / norm**2 + (sigma / norm - 1) ** 2), 0.1
    )
    assert last["loss"] == pytest.approx((last["loss_stage_0"] + last["loss_stage_1"]) / 2)


def test_validation_changes_no_weight_and_resumes(tmp_path):
    images, settings = random_images(8), {"holdout": 3, "dropout": 0.2}
    train_small(images, tmp_path / "plain", steps=4, val_every=0, **settings)
    train_small(images, tmp_path / "whole", steps=4, val_every=2, **settings)
    train_small(images, tmp_path / "parts", steps=2, val_every=2, **settings)
    dvdp.train(images, tmp_path / "parts", steps=4, resume=True)
    assert_same_state(tmp_path / "plain", tmp_path / "whole")
    assert validations(tmp_path / "parts") == validations(tmp_path / "whole")
    assert not (tmp_path / "plain/validation.jsonl").exists()
