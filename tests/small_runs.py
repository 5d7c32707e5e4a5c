"""Very small runs, for the tests of training and sampling."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import dvdp

SMALL = {
    "size": 8,
    "turning_points": [500],
    "width": 8,
    "multipliers": [1, 2],
    "batch_size": 4,
    "warmup_steps": 2,
    "sample_steps": 4,
    "preview_every": 0,
    "tensorboard": False,
    "device": "cpu",
}


def random_images(count, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *(shape or (8, 8, 3))), np.uint8)


def write_classes(folder, count=6, classes=("cat", "dog")):
    for index, image in enumerate(random_images(count)):
        path = folder / classes[index % len(classes)] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def small_config(**settings):
    return dvdp.TrainConfig.from_preset(**SMALL | settings)


def train_small(data, out, **settings):
    small = dict(SMALL)
    if "model" in settings or "pretrained" in settings:
        del small["width"], small["multipliers"]
    return dvdp.train(data, out, **small | settings)


def train_arguments(data, out, **settings):
    """The command line that does what `train_small` does."""
    arguments = ["train", str(data), "--out", str(out)]
    for name, value in (SMALL | settings).items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{option}" if value else f"--no-{option}")
        else:
            arguments += [f"--{option}", *map(str, value if isinstance(value, list) else [value])]
    return arguments


def start(arguments, program=("-m", "dvdp"), **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, *program, *arguments], env=environment, **options)


def checkpoint_paths(run):
    return sorted((run / "checkpoints").glob("*.safetensors"))


def saved_steps(run):
    return [int(path.stem.removeprefix("step-")) for path in checkpoint_paths(run)]


def latest_state(run):
    return load_file(checkpoint_paths(run)[-1])


def assert_same_state(run, other):
    assert saved_steps(run)[-1] == saved_steps(other)[-1]
    torch.testing.assert_close(latest_state(run), latest_state(other), rtol=0, atol=0)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_pngs(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def torchrun(*arguments):
    """Returns the standard error of a job that succeeds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    program, pipe = ("-m", "torch.distributed.run"), {"stderr": subprocess.PIPE, "text": True}
    with start([*launch, *map(str, arguments)], program, **pipe) as process:
        try:
            messages = process.communicate(timeout=240)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, messages
    return messages
