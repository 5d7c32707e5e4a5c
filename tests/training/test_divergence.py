import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import dvdp
from dvdp.cli import main
from dvdp.training.divergence import LossWatch
from small_runs import checkpoint_paths, metrics, random_images, saved_steps, train_small

LEVELS = np.array([0.5, 0.2, 0.02])
# One image's loss over its stage's mean. An ε-network's falls by orders of magnitude with t.
NOISES = {
    "exponential": lambda rng, shape: rng.exponential(1, shape),
    "lognormal": lambda rng, shape: rng.lognormal(-0.5, 1, shape),
    "by time": lambda rng, shape: 6 * np.exp(-6 * rng.random(shape)),
}


def follow(trend, batch_size, noise="exponential", seed=0):
    """The watch after each step, of losses that are `trend` times their stages' levels."""
    scatter = NOISES[noise](np.random.default_rng(seed), (len(trend), batch_size)).mean(1)
    watch = LossWatch(len(LEVELS), 0)
    for step, loss in enumerate(np.resize(LEVELS, len(trend)) * trend * scatter, 1):
        watch.add(step, (step - 1) % len(LEVELS), float(loss), batch_size)
        yield watch


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("batch_size", [1, 4, 128])
def test_a_healthy_loss_raises_no_alarm(noise, batch_size):
    learning = 1 + 20 * np.exp(-np.arange(4000) / 30)
    learning[1000::500] = 1e9  # now and then a corrupt image
    assert not any(watch.risen for watch in follow(learning, batch_size, noise))
    for seed in range(10):  # Fine-tuning starts on the level, with nothing known about it.
        assert not any(watch.risen for watch in follow(np.ones(150), batch_size, noise, seed))


def test_spikes_of_a_loss_near_zero_raise_no_alarm():
    trend = np.repeat([1e-5, 1e-2], 300)
    assert not any(watch.risen for watch in follow(trend, 32))


@pytest.mark.parametrize(("batch_size", "factor"), [(1, 400), (1, 10), (32, 400), (32, 2.5)])
def test_a_rise_is_found_and_dated(batch_size, factor):
    *_, watch = follow(np.repeat([1, factor], [1500, 300]), batch_size)
    assert watch.risen
    assert 1480 <= watch.good_step <= 1505


def test_a_slow_rise_is_found():
    *_, watch = follow(np.geomspace(1, 5, 10_000), 32)
    assert watch.risen


@pytest.mark.parametrize(("after", "risen"), [(1, False), (1.6, True)])
def test_only_the_old_level_counts_as_recovery(after, risen):
    states = [watch.risen for watch in follow(np.repeat([1, 300, after], [600, 30, 900]), 32)]
    assert states[629]
    assert states[-1] == risen


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("divergence")
    np.save(folder / "data.npy", random_images(8))
    train_small(folder / "data.npy", folder / "run", steps=30, batch_size=16, keep_checkpoints=1)
    return folder


@pytest.fixture
def resume(trained, tmp_path):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    command = ["train", str(trained / "data.npy"), "--out", str(run), "--resume"]
    return lambda options: main(command + options.split())


@pytest.mark.parametrize("earlier_release", [False, True])
def test_the_last_checkpoint_before_a_rise_is_kept(resume, tmp_path, capsys, earlier_release):
    run = tmp_path / "run"
    good = checkpoint_paths(run)[0]
    if earlier_release:
        with safe_open(good, "pt") as file:
            description = json.loads(file.metadata()["dvdp"])
        del description["loss_watch"]
        tensors = {name: tensor.clone() for name, tensor in load_file(good).items()}
        save_file(tensors, good, {"dvdp": json.dumps(description)})
    assert resume("--steps 60 --lr 2 --checkpoint-every 1") == 1
    assert metrics(run)[-1]["loss"] > 5 * metrics(run)[0]["loss"]
    assert saved_steps(run) == [30, 60]
    assert f"{good} is kept" in capsys.readouterr().err.splitlines()[-1]

    assert resume("--steps 64 --lr 1e-3 --new-data") == 1
    assert saved_steps(run) == [30, 64]
    capsys.readouterr()
    dvdp.load_run(run)
    assert "the loss rose after step 30" in capsys.readouterr().err

    checkpoint_paths(run)[-1].unlink()
    assert resume("--steps 40 --lr 1e-3") == 0
    assert saved_steps(run) == [40]


def test_a_rise_is_followed_through_many_short_jobs(resume, tmp_path):
    codes = [resume(f"--steps {steps} --lr 2") for steps in range(33, 48, 3)]
    assert codes[-1] == 1
    assert saved_steps(tmp_path / "run") == [30, 45]


def test_harder_new_data_is_no_divergence(tmp_path):
    class Silent(torch.nn.Conv2d):
        def forward(self, u, t):
            return 0 * super().forward(u)

    settings = {"batch_size": 32, "value_range": [-1, 1], "resume": True, "keep_checkpoints": 1}
    grey = np.zeros((4, 8, 8, 3), np.float32)
    train_small(grey, tmp_path, model=Silent(3, 3, 1), steps=40, **settings)
    train_small(grey + 1, tmp_path, model=Silent(3, 3, 1), steps=100, new_data=True, **settings)
    before, after = metrics(tmp_path)
    assert after["loss_stage_1"] > 10 * before["loss_stage_1"]
    assert saved_steps(tmp_path) == [100]
