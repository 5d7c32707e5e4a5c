import subprocess
from dataclasses import fields

import numpy as np
import pytest
import torch

import dvdp
from dvdp.cli import main
from small_runs import latest_state, metrics, read_pngs, saved_steps, start, write_classes


@pytest.fixture
def dvdp_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data")

    def run(line):
        try:
            return main(line.split())
        except SystemExit as stop:
            return stop.code

    return run


def test_the_documented_command_lines(dvdp_command, tmp_path):
    train = "train data --out run --preset tiny --size 16 --batch-size 2 --seed 1"
    assert dvdp_command(f"{train} --steps 2") == 0
    assert dvdp_command(f"{train} --steps 3 --resume") == 0
    assert dvdp_command("sample run --out out --count 3 --seed 1 --batch-size 2 --steps 3") == 0
    assert saved_steps(tmp_path / "run") == [2, 3]
    assert read_pngs(tmp_path / "out").shape == (3, 16, 16, 3)


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ("--turning-points 200 400", "turning_points", (200, 400)),
        ("--turning-points 200,400", "turning_points", (200, 400)),
        ("--turning-points none", "turning_points", ()),
        ("--value-range -3 3", "value_range", (-3, 3)),
        ("--size 32x48", "size", (32, 48)),
        ("--blocks 1 2 3", "blocks", (1, 2, 3)),
        ("--blocks 3", "blocks", 3),
        ("--condition text box=xy", "condition", ("text", "box=xy")),
        ("--condition none", "condition", ()),
        ("--noise-schedule 0.1,0.2", "noise_schedule", (0.1, 0.2)),
        ("--noise-schedule cosine", "prediction", "v"),
        ("--preset ffhq256-latent --noise-schedule flow", "beta_end", None),
        ("--preset cifar32 --no-flip", "flip", False),
    ],
)
def test_options_become_settings(dvdp_command, monkeypatch, options, name, value):
    configs = []

    def keep(data, out, **settings):
        configs.append(dvdp.TrainConfig.from_preset(**settings))

    monkeypatch.setattr("dvdp.training.start.train", keep)
    assert dvdp_command(f"train data --out run {options}") == 0
    assert getattr(configs[0], name) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("train data", "--out"),
        ("train nowhere --out run", "no such file or folder"),
        ("train data --out data/cat/0.png", "is a file"),
        ("train data --out data/cat/0.png/run", "cannot write to"),
        ("train data --out run --size 40", "32 or 48"),
        ("train data --out run --steps many", "steps must be a whole number"),
        ("train data --out run --turning-points 600 300", "turning"),
        ("train data --out run --preset huge", "huge"),
        ("train data --out run --config none.toml", "none.toml"),
        ("train data --out run --step 3", "--step"),
        ("train data/cat --out run --conditional", "conditional needs classes"),
        ("train data --out run --size 160000000", "size is limited to 16,384"),
        ("train data --out run --batch-size 1000000", "batch_size is limited to 65,536"),
        ("train data --out run --blocks 1000000", "blocks is limited to 64"),
        ("train data --out run --width 4096 --multipliers 64 64 64", "GB of memory"),
        ("plan data --width 4096 --multipliers 64 64 64", "GB of memory"),
        ("plan data --plot data/cat/0.png/plan.png", "cannot write to"),
        ("eval data data --size 160000000", "size is limited"),
        ("eval data data --bound-steps 1001", "up to 1,000"),
        (f"sample data --count {10**20}", "up to 10,000,000"),
        ("sample data --count 1e20", "up to 10,000,000"),
        ("sample data --batch-size 1000000", "up to 65,536"),
        (f"sample data --first {10**20}", "first is limited to"),
        ("sample nowhere --out a", "does not exist"),
        ("sample data --out a", "has no checkpoint"),
        ("sample data --out a --count 0", "positive"),
    ],
)
def test_mistakes_get_one_line(dvdp_command, capsys, line, message):
    assert dvdp_command(line) in (1, 2)
    lines = [x for x in capsys.readouterr().err.splitlines() if x and not x.startswith("reading")]
    assert len(lines) == 1
    assert message in lines[0]


NUMBERS = [f.name for f in fields(dvdp.TrainConfig) if f.metadata["kind"] in (int, float)]


@pytest.mark.parametrize("value", ["1e40", "-1e40"])
def test_every_number_has_a_limit(dvdp_command, capsys, value):
    for name in NUMBERS:
        assert dvdp_command(f"train nowhere --out run --{name.replace('_', '-')}={value}") == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert name in line


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", (False, None)), ("--json --device cuda:1", (True, "cuda:1"))],
)
def test_the_doctor_gets_its_options(dvdp_command, monkeypatch, options, expected):
    monkeypatch.setattr(
        "dvdp.cli.doctor.doctor", lambda as_json, device: (as_json, device) == expected
    )
    assert dvdp_command(f"doctor {options}") == 0


def test_a_failed_allocation_gets_one_line(dvdp_command, monkeypatch, capsys):
    monkeypatch.setattr(
        "dvdp.training.start.train", lambda **_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert dvdp_command("train data --out run") == 1
    assert "out of memory; lower --batch-size" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "sample", "export", "demo", "doctor"])
def test_help_does_not_wait_for_torch(command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    text, imports = start(
        [command, "--help"], ("-X", "importtime", "-m", "dvdp"), **pipes
    ).communicate()
    assert text.startswith(f"usage: dvdp {command}")
    assert "torch" not in imports


def test_help_shows_each_presets_values(dvdp_command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    assert dvdp_command("train --help") == 0
    text = capsys.readouterr().out
    assert (
        "[tiny: 32; cifar32, celeba64: 128; ffhq256, lsun256, ffhq256-latent: 24; ffhq1024: 8]"
        in text
    )
    assert "[tiny: 0.999; others: 0.9999]" in text
    assert "steps between log entries [default: 100]" in text


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["", "--precision fp16", "--precision fp32 --accumulation 2"])
def test_train_resume_and_sample_on_a_gpu(dvdp_command, tmp_path, capsys, precision):
    train = (
        f"train data --no-tensorboard --dropout 0.1 --flip --log-every 30 --workers 2 {precision}"
    )
    assert dvdp_command(f"{train} --out whole --steps 120 --preview-every 30") == 0
    assert f"{precision[12:16] or 'bf16'} on 1 × cuda" in capsys.readouterr().err
    assert dvdp_command(f"{train} --out parts --steps 90 --preview-every 0") == 0
    assert dvdp_command(f"{train} --out parts --steps 120 --resume") == 0
    whole, parts = metrics(tmp_path / "whole"), metrics(tmp_path / "parts")
    assert whole[-1]["loss"] < whole[0]["loss"]
    # cuDNN's gradients are not repeatable to the bit, but other noise would show.
    assert parts[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=0.01)
    assert all(tensor.isfinite().all() for tensor in latest_state(tmp_path / "parts").values())

    sample = "sample parts --count 7 --guidance 2"
    assert (
        dvdp_command(f"{sample} --out gpu --batch-size 3 --animation a.gif {precision[:16]}") == 0
    )
    assert dvdp_command(f"{sample} --out cpu --device cpu") == 0
    on_gpu, on_cpu = read_pngs(tmp_path / "gpu"), read_pngs(tmp_path / "cpu")
    assert len(np.unique(on_gpu, axis=0)) == 7
    assert np.abs(on_gpu.astype(int) - on_cpu).mean() < 3


@pytest.mark.gpu
def test_a_cpu_run_goes_on_on_a_gpu_and_leaves_its_generator_alone(dvdp_command, tmp_path):
    train = "train data --out run --no-tensorboard --batch-size 4 --activation-checkpointing"
    assert dvdp_command(f"{train} --steps 2 --device cpu --preview-every 0") == 0
    before = torch.cuda.get_rng_state()
    assert dvdp_command(f"{train} --steps 8 --device cuda --resume") == 0
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert metrics(tmp_path / "run")[-1]["skipped"] == 0
    assert dvdp.load_run(tmp_path / "run").sample(2).is_cuda
