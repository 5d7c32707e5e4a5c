import random

import pytest
import torch

import dvdp
from dvdp.training.memory import least_parameters
from small_runs import train_small


def test_the_count_of_parameters_is_a_near_lower_bound():
    rng = random.Random(0)
    for _ in range(8):
        multipliers = [rng.choice([1, 2, 8]) for _ in range(rng.randint(1, 3))]
        config = dvdp.UNetConfig(
            width=8, multipliers=multipliers, blocks=rng.randint(1, 3), attention_levels=()
        )
        with torch.device("meta"):
            count = sum(p.numel() for p in dvdp.UNet(config).parameters())
        assert count / 5 < least_parameters(config) <= count


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"width": 4096}, ValueError, "the machine has 1 GB: lower width"),
        ({"batch_size": 65536}, ValueError, "lower batch_size"),
        ({"batch_size": 65536, "accumulation": 64}, FileNotFoundError, "missing"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_data_is_read(
    tmp_path, monkeypatch, settings, error, message
):
    monkeypatch.setattr("dvdp.training.memory.machine_memory", lambda: 10**9)
    with pytest.raises(error, match=message):
        train_small(tmp_path / "missing", tmp_path / "run", **settings)
