import os
import shutil
import signal
import sys
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dvdp
from dvdp.cli import main
from dvdp.common.ranks import carried_device, choose_device
from dvdp.training import gradients
from graph_stand_in import TORCH_VERSIONS, stand_in
from small_runs import (
    assert_same_state,
    checkpoint_paths,
    read_pngs,
    saved_steps,
    torchrun,
    train_arguments,
    train_small,
    write_classes,
)

SETTINGS = {"dropout": 0.1, "flip": True, "checkpoint_every": 2, "preview_every": 2}


def on_each_rank_with_a_restart(root):
    """Rank 1 runs out of memory in its first life. In the second, each rank is late once."""
    rank, data = int(os.environ["RANK"]), root / "data"
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        loss, calls = dvdp.Process.loss, []

        def failing_loss(*arguments, **options):
            calls.append(None)
            if rank == 1 and len(calls) == 4:
                raise torch.OutOfMemoryError("on purpose")
            return loss(*arguments, **options)

        with (
            mock.patch.object(dvdp.Process, "loss", failing_loss),
            # As under NCCL, while the other rank is in a collective.
            mock.patch(
                "torch.distributed.destroy_process_group", side_effect=lambda *_: time.sleep(600)
            ),
        ):
            sys.exit(main(train_arguments(data, root / "restarted", steps=6, **SETTINGS)))
    for late, steps in enumerate((4, 6)):
        time.sleep(0.5 * (rank == late))
        dvdp.train(data, root / "restarted", steps=steps, resume=True)
        assert not torch.distributed.is_initialized()


class Lopsided(torch.nn.Module):
    """Each rank fills the buckets in another order, and leaves another layer unused."""

    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Conv2d(3, 3, 1) for _ in range(5))
        self.route = [(0, 4, 1, 2), (3, 2, 0, 4)][rank]

    def forward(self, u, t):
        for index in self.route:
            u = self.layers[index](u).tanh()
        return u


def exchange_buckets(rank):
    process, images = dvdp.Process(()), torch.linspace(-1, 1, 96).view(2, 1, 3, 4, 4)
    for graphs, accumulation in ((False, 1), (False, 2), (True, 2)):
        config = dvdp.StepConfig("fp32", accumulation, 0, (0, 0), graphs=graphs)
        with (
            stand_in(TORCH_VERSIONS[-1]) as device,
            mock.patch.object(gradients, "_BUCKET_BYTES", 1),
        ):
            step = dvdp.TrainStep(Lopsided(rank), process, config)
            for number in range(3):
                twins, wanted = [Lopsided(0), Lopsided(1)], 0
                for other, twin in enumerate(twins):
                    twin.load_state_dict(step.model.state_dict())
                    torch.manual_seed(number)
                    for piece in images[other].repeat(2, 1, 1, 1).chunk(accumulation):
                        wanted += process.loss(twin, piece, stage=0) / (2 * accumulation)
                torch.manual_seed(number)
                loss, _ = step(images[rank].repeat(2, 1, 1, 1), None, 0, 0.1)
                torch.testing.assert_close(loss, wanted)
                for name, _ in step.model.named_parameters():
                    pair = [twin.get_parameter(name) for twin in twins]
                    parts = torch.autograd.grad(wanted, pair, None, True, materialize_grads=True)
                    torch.testing.assert_close(step.state_dict()[f"exp_avg.{name}"], sum(parts))
        assert device.replays == 4 * graphs


def on_each_rank(root):
    """Several scenes in one launch, which takes longer than all of them."""
    from safetensors.torch import save_file

    torch.distributed.init_process_group("gloo")
    rank, data = torch.distributed.get_rank(), root / "data"
    exchange_buckets(rank)
    train_small(data, root / "whole", steps=6, **SETTINGS)
    train_small(data, root / "parts", steps=3, **SETTINGS)
    with pytest.raises(FileExistsError):
        train_small(data, root / "parts", steps=6)

    # The wrapper is what could leak into names; generating code would only take time.
    with mock.patch("torch.compile", partial(torch.compile, backend="eager")):
        run = train_small(data, root / "compiled", steps=1, compile=True)
    np.save(root / f"compiled{rank}.npy", run.sample(2))

    inputs = []

    def watch(module, arguments):
        inputs.append(arguments[0].detach().clone())
        if rank == 1 and len(inputs) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    torch.manual_seed(rank)
    model = dvdp.UNet(dvdp.UNetConfig(width=8, multipliers=(1,), attention_levels=()))
    model.register_forward_pre_hook(watch)
    with pytest.raises(KeyboardInterrupt):
        train_small(np.zeros((1, 8, 8, 3), np.uint8), root / "stopped", model=model, steps=99)
    seen = {f"input.{index}": u for index, u in enumerate(inputs)} | model.state_dict()
    save_file({k: v.clone().contiguous() for k, v in seen.items()}, root / f"rank{rank}")

    outputs = ["--out", f"{root}/two", "--npz", f"{root}/two.npz", "--grid", f"{root}/two.png"]
    options = ["--count", "7", "--batch-size", "3", "--device", "cpu"]
    assert main(["sample", str(root / "whole"), *outputs, *options]) == 0
    torch.distributed.destroy_process_group()


def test_buckets_leave_while_backward_goes_on(monkeypatch):
    monkeypatch.setattr(gradients, "_BUCKET_BYTES", 1)
    model, events, all_reduce = Lopsided(0), [], torch.distributed.all_reduce
    model.layers[0].bias.register_hook(lambda _: events.append("first layer"))
    monkeypatch.setattr(
        torch.distributed,
        "all_reduce",
        lambda *a, **k: events.append("sent") or all_reduce(*a, **k),
    )
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        step = dvdp.TrainStep(model, dvdp.Process(()))
        for _ in range(2):
            events.clear()
            step(torch.zeros(1, 3, 4, 4), None, 0, 0.1)
    finally:
        torch.distributed.destroy_process_group()
    assert events.index("first layer") >= 6  # the later layers' weights and biases
    assert events.count("sent") == 10 + 1


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    write_classes(root / "data")
    torchrun(__file__, "on_each_rank", root)
    return root


def test_torchrun_resumes_to_the_weights_of_an_unbroken_run(root):
    arguments = train_arguments(root / "data", root / "parts", steps=6, resume=True, **SETTINGS)
    torchrun("-m", "dvdp", *arguments)
    assert_same_state(root / "whole", root / "parts")
    assert len(list((root / "whole/previews").iterdir())) == 3


def test_an_error_on_one_rank_ends_the_job_and_a_restart_goes_on(root):
    messages = torchrun("--max-restarts=1", __file__, "on_each_rank_with_a_restart", root)
    errors = [line for line in messages.splitlines() if "dvdp: error" in line]
    assert "rank 1: out of memory" in errors[0]
    assert "resuming from step 2" in messages
    assert_same_state(root / "whole", root / "restarted")


@pytest.mark.parametrize(
    ("stored", "gpus", "ranks", "expected"),
    [
        ("cuda:1", 2, 2, ["cuda:0", "cuda:1"]),
        ("cuda:1", 2, 1, ["cuda:1"]),
        ("cuda:1", 1, 1, ["cuda:0"]),
        ("cpu", 2, 2, ["cpu", "cpu"]),
    ],
)
def test_a_stored_device_gives_way_to_the_launch(monkeypatch, stored, gpus, ranks, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    for rank, device in enumerate(expected):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert choose_device(carried_device(stored)) == torch.device(device)


def test_resuming_takes_the_carried_device_unless_one_is_given(root, tmp_path, monkeypatch):
    run = shutil.copytree(root / "whole", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace('"cpu"', '"cuda:1"'))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="--device cpu moves it"):
        dvdp.train(root / "data", run, steps=7, resume=True)
    assert dvdp.train(root / "data", run, steps=7, resume=True, device="cpu").step == 7


def test_one_process_goes_on_where_two_stopped(root, tmp_path):
    run = shutil.copytree(root / "whole", tmp_path / "run")
    assert dvdp.train(root / "data", run, steps=7, resume=True).step == 7


def test_ranks_share_stages_and_weights_but_not_noise(root):
    first, second = (load_file(root / f"rank{rank}") for rank in range(2))
    assert len({tensor.shape for name, tensor in first.items() if "input." in name}) == 2
    for name, tensor in first.items():
        assert tensor.shape == second[name].shape
        assert torch.equal(tensor, second[name]) != name.startswith("input.")


def test_a_checkpoint_of_compiled_ranks_loads_alone(root):
    alone = checkpoint_paths(root / "compiled")[0].rename(root / "alone.safetensors")
    images = dvdp.load_run(alone, device="cpu").sample(2)
    np.testing.assert_allclose(images, np.load(root / "compiled1.npy"), atol=1e-4)


def test_a_signal_to_one_rank_stops_both_after_saving(root):
    assert saved_steps(root / "stopped") == [4]


def test_two_ranks_sample_the_same_seven_images_as_one(root):
    options = ["--out", str(root / "one"), "--count", "7", "--device", "cpu"]
    assert main(["sample", str(root / "whole"), *options]) == 0
    images = read_pngs(root / "two")
    assert len(np.unique(images, axis=0)) == 7
    np.testing.assert_allclose(images.astype(int), read_pngs(root / "one"), atol=1, rtol=0)
    np.testing.assert_array_equal(np.load(root / "two.npz")["arr_0"], images)


if __name__ == "__main__":
    from pathlib import Path

    globals()[sys.argv[1]](Path(sys.argv[2]))
