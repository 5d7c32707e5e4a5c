import multiprocessing
import os
import random
import signal
import subprocess
import time

import pytest
import torch
from PIL import Image

import dvdp
from dvdp.cli import main
from small_runs import (
    assert_same_state,
    latest_state,
    metrics,
    random_images,
    saved_steps,
    start,
    train_arguments,
    train_small,
    write_classes,
)

IMAGES = random_images(5)


class Faulty(torch.nn.Conv2d):
    def __init__(self, bad_calls=()):
        super().__init__(3, 3, 1)
        self.bad_calls, self.calls = bad_calls, 0

    def forward(self, u, t):
        self.calls += 1
        return super().forward(u) * (torch.nan if self.calls in self.bad_calls else 1)


def test_one_bad_gradient_is_skipped(tmp_path):
    train_small(IMAGES, tmp_path, model=Faulty([3]), steps=6, checkpoint_every=3)
    assert metrics(tmp_path)[0]["skipped"] == 1
    assert saved_steps(tmp_path) == [4, 6]
    assert all(tensor.isfinite().all() for tensor in latest_state(tmp_path).values())


@pytest.mark.parametrize(("steps", "stop"), [(1000, 60), (9, 9)])
def test_only_bad_gradients_end_the_run_and_keep_the_good_checkpoints(tmp_path, steps, stop):
    model = Faulty(range(6, 2000))
    with pytest.raises(FloatingPointError, match=f"at step {stop}.*checkpoint of step 4 is kept"):
        train_small(IMAGES, tmp_path, model=model, steps=steps, checkpoint_every=2, max_skipped=55)
    assert saved_steps(tmp_path) == [2, 4]


def test_divergence_is_a_failing_exit(tmp_path, capsys):
    assert main(train_arguments(write_classes(tmp_path / "d"), tmp_path, steps=9, lr=1e30)) == 1
    assert "diverged" in capsys.readouterr().err.splitlines()[-1]


def test_previews_and_logs_leave_the_weights_alone(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_small(IMAGES, tmp_path / "off", steps=5, dropout=0.1)
    settings = {"preview_every": 2, "log_every": 2, "tensorboard": True, "preview_count": 4}
    train_small(IMAGES, run := tmp_path / "on", steps=5, dropout=0.1, **settings)
    assert_same_state(tmp_path / "off", run)

    rows = metrics(run)
    assert [row["step"] for row in rows] == [2, 4, 5]
    assert rows[0]["loss"] == pytest.approx((rows[0]["loss_stage_0"] + rows[0]["loss_stage_1"]) / 2)
    assert rows[0]["images_per_second"] > 0
    assert [Image.open(path).size for path in (run / "previews").iterdir()] == [(18, 18)] * 3
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert events.Scalars("loss/stage_1")[0].value == pytest.approx(rows[0]["loss_stage_1"])
    assert [event.step for event in events.Scalars("images_per_second")] == [2, 4, 5]
    assert [event.step for event in events.Images("preview")] == [2, 4, 5]


def test_a_slow_last_preview_is_left_out(tmp_path, capsys):
    settings = {"preview_every": 2, "preview_count": 1024, "sample_steps": 1000}
    train_small(IMAGES, tmp_path, steps=1, **settings)
    assert "no last preview" in capsys.readouterr().err


def test_a_signal_does_not_wait_for_a_preview(tmp_path):
    class Interrupted(Faulty):
        def forward(self, u, t):
            if not self.training:
                signal.raise_signal(signal.SIGINT)
            return super().forward(u, t)

    with pytest.raises(KeyboardInterrupt):
        train_small(IMAGES, tmp_path, model=Interrupted(), steps=99, preview_every=2)
    assert saved_steps(tmp_path) == [3]
    assert not (tmp_path / "previews").exists()


def test_results_are_read_only_to_log(tmp_path, monkeypatch):
    from dvdp.training.log import Tally

    reads, settle = [], Tally.settle
    monkeypatch.setattr(Tally, "settle", lambda s: (reads.append(len(s._pending)), settle(s)))
    train_small(IMAGES, tmp_path, model=Faulty(), steps=30, log_every=10)
    assert [count for count in reads if count] == [10, 10, 10]


def test_clocks_save_and_stop(tmp_path):
    train_small(IMAGES, tmp_path / "a", steps=4, checkpoint_minutes=0, keep_checkpoints=2)
    assert saved_steps(tmp_path / "a") == [3, 4]
    assert train_small(IMAGES, tmp_path / "b", steps=1000, max_minutes=0).step == 1


def test_failing_data_saves_first(tmp_path):
    model = Faulty()

    class Failing(list):
        def __getitem__(self, index):
            if model.calls == 3:
                raise OSError("the server is gone")
            return super().__getitem__(index)

    with pytest.raises(OSError, match="the server is gone"):
        train_small(Failing(IMAGES), tmp_path, model=model, steps=9)
    assert saved_steps(tmp_path) == [3]


def test_a_failing_worker_leaves_no_process_behind(tmp_path):
    before = set(multiprocessing.active_children())
    with pytest.raises(TypeError) as still_held:
        train_small([Image.new("RGB", (8, 8)), "junk"], tmp_path, workers=1)
    assert "items must be images" in str(still_held.value)
    assert set(multiprocessing.active_children()) <= before


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_whole_job_saves_first(tmp_path, number):
    data, run = write_classes(tmp_path / "data"), tmp_path / "run"
    arguments = train_arguments(data, run, steps=10**6, log_every=1, workers=1)
    with start(arguments, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for((run / "metrics.jsonl").exists, process)
            with pytest.raises(OSError, match="another process is training"):
                train_small(data, run, resume=True)
            os.killpg(process.pid, number)
            messages = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode in (128 + number, -number)
    assert "Traceback" not in messages
    assert saved_steps(run) == [metrics(run)[-1]["step"]]


@pytest.mark.parametrize(
    ("number", "ignored", "saved"),
    [(signal.SIGUSR2, False, 1), (signal.SIGHUP, False, 1), (signal.SIGHUP, True, 3)],
)
def test_other_warnings_save_first_unless_under_nohup(tmp_path, number, ignored, saved):
    class Warned(Faulty):
        def forward(self, u, t):
            signal.raise_signal(number)
            return super().forward(u, t)

    seen = []
    handler = signal.SIG_IGN if ignored else lambda *_: seen.append(saved_steps(tmp_path))
    before = signal.signal(number, handler)
    try:
        assert train_small(IMAGES, tmp_path, model=Warned(), steps=3).step == saved
    finally:
        signal.signal(number, before)
    assert seen == ([] if ignored else [[1]])


UNGUARDED = """
import multiprocessing, torch, dvdp

class Noise(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): return torch.rand(3, 16, 16) * 2 - 1

for method in ("forkserver", "spawn"):
    multiprocessing.set_start_method(method, force=True)
    dvdp.train(Noise(), method, steps=1, batch_size=2, workers=1, preview_every=0, device="cpu")
"""


def test_workers_do_not_run_the_script_again(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    assert start([], ["script.py"], cwd=tmp_path).wait(120) == 0
    assert saved_steps(tmp_path / "forkserver") == saved_steps(tmp_path / "spawn") == [1]


# Each life is a fork of one process that has imported everything, and so starts at once.
LIVES = """
import os, sys, torch, torch._dynamo, dvdp.training.start
from dvdp.cli import main
for _ in sys.stdin:
    if not os.fork():
        print(os.getpid(), flush=True)
        os._exit(main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_twenty_kills_end_with_the_weights_of_an_unbroken_run(tmp_path):
    data, run = write_classes(tmp_path / "data"), tmp_path / "killed"
    settings = {"dropout": 0.1, "flip": True, "log_every": 1, "preview_every": 5}
    arguments = train_arguments(data, run, steps=10**6, checkpoint_every=1, resume=True, **settings)
    moments = random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with start(arguments, ("-c", LIVES), text=True, **pipes) as lives:
        for life in range(20):
            before = saved_steps(run)
            print(file=lives.stdin, flush=True)
            pid = int(lives.stdout.readline())
            try:
                if life % 2:  # The others may die while starting up.
                    wait_for(lambda: saved_steps(run) != before, lives)  # noqa: B023
                time.sleep(moments.uniform(0, 0.15))
            finally:
                os.kill(pid, signal.SIGKILL)
            assert int(lives.stdout.readline()) == -signal.SIGKILL
    steps = saved_steps(run)[-1] + 2
    dvdp.train(data, run, steps=steps, resume=True)
    train_small(data, tmp_path / "unbroken", steps=steps, **settings)
    assert_same_state(run, tmp_path / "unbroken")
    assert [row["step"] for row in metrics(run)] == list(range(1, steps + 1))
    assert len(os.listdir(run / "checkpoints")) == 3
