"""The end-to-end benchmark's two sides, its locks and its page. Nothing here is timed."""

import json
import re
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import end_to_end_report as report
from common.machine import describe_machine
from dvdp import UNetConfig
from unet import jobs
from unet.turns import Turns


@pytest.mark.parametrize("task", ["sample", "train"])
def test_both_sides_run(task, tmp_path, monkeypatch):
    config = UNetConfig(width=8, multipliers=(1, 1), blocks=1, attention_levels=(), head_channels=8)
    monkeypatch.setitem(jobs.UNET_PRESETS, "small", config)
    monkeypatch.setitem(jobs.PRESETS, "small", {"turning_points": (600,)})
    monkeypatch.setattr(jobs, "LEAST_SECONDS", 1e-6)
    case = jobs.Case(task, "small", 8, 2, torch.device("cpu"), torch.float32)
    ours = jobs.ours(case, Turns(tmp_path, 1))
    for result in (*ours["variants"].values(), *jobs._eager_peers(case, float("inf")).values()):
        assert result["images_per_s"] > 0
        assert result["peak_bytes"] > 0
    preset = ours["variants"]["preset"]
    assert (preset["turning_points"], preset["calls"] % 2) == ((600,), 0)
    counts = ours["gigaflops"]
    assert 4 / 9 * counts["peer"] < counts["ours"][0] < counts["peer"]


def test_memory_is_not_promised_twice(tmp_path):
    order = []

    def second():
        with Turns(tmp_path, 3).memory(2):
            order.append("second")

    thread = threading.Thread(target=second)
    with Turns(tmp_path, 3).memory(2):
        thread.start()
        thread.join(0.3)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_other_jobs_stand_still_while_one_is_timed(tmp_path):
    script = (
        "import os, subprocess, sys, time, psutil\n"
        "from unet.turns import Turns\n"
        "other = psutil.Popen(['sleep', '30'])\n"
        "if os.fork():\n"
        "    os.wait(), other.kill(), sys.exit()\n"
        "turns = Turns(sys.argv[1], 1, os.getppid())\n"
        "with turns.device(alone=True):\n"
        "    time.sleep(0.2), print(other.status())\n"
        "print(other.status(), flush=True)\n"
    )
    command = [sys.executable, "-c", script, tmp_path]
    during, after = subprocess.check_output(command, cwd=report.ROOT / "bench", text=True).split()
    assert during == "stopped" != after


def test_the_page_shows_the_stored_results(tmp_path):
    page = shutil.copy(report.PAGE, tmp_path / "speed.md")
    report.write(page)
    assert page.read_text() == report.PAGE.read_text()


def test_a_file_of_a_few_rows_is_reported_with_its_version(tmp_path):
    stored = json.loads((report.ROOT / "bench" / "results" / "end_to_end-cpu.json").read_text())
    stored["rows"] = {"train-32-1": stored["rows"]["train-32-1"]}
    ours = stored["rows"]["train-32-1"]["ours"]["variants"]
    ours["preset"] = {"images_per_s": 2 * ours["none"]["images_per_s"]}
    stored["machine"] |= describe_machine()
    path = tmp_path / "end_to_end-few.json"
    path.write_text(json.dumps(stored))
    _, tables, (row,) = report.section(path)
    assert re.search(r"dvdp-kernels \d+\.\d+", tables)
    assert f"no turning points | not measured | {row.speed_up('none'):.2f}×" in tables
    assert f"preset's turning points | not measured | {2 * row.speed_up('none'):.2f}×" in tables


def test_a_run_out_of_time_is_resumed(tmp_path):
    stored = json.loads((report.ROOT / "bench" / "results" / "end_to_end-h100.json").read_text())
    out = tmp_path / "results.json"
    out.write_text(json.dumps(stored))
    del stored["rows"]["train-32-1"]["ours"]
    command = [sys.executable, report.ROOT / "bench" / "end_to_end.py", "--out", out]
    command += ["--device", "cpu", "--rows", "train-32-1", "--resume", "--limit", "0.001"]
    assert subprocess.run(command).returncode == 0
    out.write_text(json.dumps(stored))
    assert subprocess.run(command).returncode == 3
