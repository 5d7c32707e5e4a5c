import json
from dataclasses import asdict

import pytest
import torch

import dvdp
from dvdp.common.config import TrainConfig, read_toml
from dvdp.common.presets import PRESETS


@pytest.mark.parametrize(
    ("name", "size", "batch", "rate", "turning_points", "millions"),
    [
        ("cifar32", 32, 128, 2e-4, (600,), 40),
        ("ffhq256", 256, 24, 1e-4, (600,), 125),
        ("lsun256", 256, 24, 1e-4, (600,), 125),
        ("ffhq1024", 1024, 8, 1e-4, (200, 400, 600), 105),
    ],
)
def test_presets_have_the_papers_settings(name, size, batch, rate, turning_points, millions):
    config = TrainConfig.from_preset(name)
    assert (config.size, config.batch_size, config.lr) == ((size, size), batch, rate)
    assert (config.turning_points, config.prediction) == (turning_points, "eps")
    assert (config.ema_decay, config.betas) == (0.9999, (0.9, 0.999))
    with torch.device("meta"):
        network = dvdp.UNet(config.part(dvdp.UNetConfig, channels=3))
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(millions * 1e6, rel=0.15)


@pytest.mark.parametrize("name", PRESETS)
def test_presets_fit_their_size_and_survive_json(name):
    config = TrainConfig.from_preset(name)
    config.part(dvdp.Process).check_shape((1, *config.size), 2 ** (len(config.multipliers) - 1))
    assert TrainConfig(**json.loads(json.dumps(asdict(config)))) == config


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("size", 64, (64, 64)),
        ("size", "32x48", (32, 48)),
        ("turning_points", "300, 600", (300, 600)),
        ("turning_points", "none", ()),
        ("turning_points", 600, (600,)),
        ("max_minutes", "none", None),
        ("steps", 1e5, 100_000),
        ("lr", "1e-3", 0.001),
        ("seed", str(2**63 - 1), 2**63 - 1),
    ],
)
def test_values_are_read_as_people_write_them(name, given, value):
    assert getattr(TrainConfig.from_preset(**{name: given}), name) == value


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batchsize": 4}, "unknown setting 'batchsize'; did you mean 'batch_size'"),
        ({"preset": "huge"}, "unknown preset 'huge'"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"steps": True}, "steps must be a whole number"),
        ({"steps": None}, "steps must be a whole number"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"lr": "nan"}, "lr must be a number"),
        ({"flip": "no"}, "flip must be true or false"),
        ({"size": [8, 8, 8]}, "size must be one side"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"value_range": [1, 0]}, "value_range must be"),
        ({"lr_decay": "cosine"}, "decay_steps"),
        ({"final_lr": 1e-5}, "needs lr_decay"),
        ({"seed": 2**63}, "seed is limited to"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        TrainConfig.from_preset(**settings)


def test_limits_bind_what_is_given_and_not_what_is_stored():
    stored = TrainConfig(preview_count=5000, batch_size=2**17)
    assert stored.resumed_with({"batch_size": 2**17, "steps": 9}).preview_count == 5000
    with pytest.raises(ValueError, match="batch_size is limited"):
        stored.resumed_with({"batch_size": 2**18})


def test_toml_as_windows_saves_it(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes(b'\xef\xbb\xbfpreset = "cifar32"\r\nbatch-size = 4\r\n')
    assert read_toml(path) == {"preset": "cifar32", "batch_size": 4}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"stepz = 3", "unknown setting 'stepz'"),
        (b"[train]\nsteps = 3", "unknown setting 'train'"),
        (b"steps = ", "Invalid value"),
        (b"batch_size = 1\nbatch-size = 2", "twice"),
        ("steps = 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_toml_names_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ValueError, match=f"a.toml: .*{message}"):
        read_toml(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ({}, [0.1, 1, 1, 1, 1]),
        ({"lr_decay": "linear", "decay_steps": 40}, [0.1, 1, 2 / 3, 0, 0]),
        ({"lr_decay": "cosine", "decay_steps": 40, "final_lr": 0.2}, [0.1, 1, 0.8, 0.2, 0.2]),
    ],
)
def test_learning_rate(decay, rates):
    config = TrainConfig.from_preset(lr=1, warmup_steps=10, **decay)
    assert [config.learning_rate(step) for step in (1, 10, 20, 40, 99)] == pytest.approx(rates)
