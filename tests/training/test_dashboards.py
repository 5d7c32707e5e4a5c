import json
import sys

import pytest

import dvdp
from small_runs import metrics, random_images, saved_steps, train_small

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(path):
    """Of W&B's own log: LevelDB's framing after a header of 7 bytes, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) < 7:
            at += left
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_what_the_files_get_and_resumes_its_run(tmp_path):
    images, run = random_images(6), tmp_path / "run"
    settings = {"wandb": "lab/dvdp", "log_every": 1, "holdout": 2, "preview_every": 2}
    train_small(images, run, steps=2, **settings)
    dvdp.train(images, run, steps=4, resume=True)
    found = [r for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for r in records(path)]
    (names,) = {(r.run.entity, r.run.project, r.run.run_id) for r in found if r.HasField("run")}
    assert names[:2] == ("lab", "dvdp")
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in found
    ]
    logged = {row["step"]: row["loss"] for row in rows if "loss" in row}
    assert logged == {row["step"]: row["loss"] for row in metrics(run)}
    for name in ("val/loss_stage_1", "preview"):
        assert [row["step"] for row in rows if name in row] == [2, 4]


def test_training_outlives_wandb(tmp_path, monkeypatch, capsys):
    def broken(*arguments):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", broken)
    train_small(random_images(2), tmp_path / "run", steps=2, log_every=1, wandb="dvdp")
    assert saved_steps(tmp_path / "run") == [2]
    assert capsys.readouterr().err.count("no more logging to W&B") == 1


def test_a_missing_library_shows_before_the_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"dvdp-kernels\[wandb\]"):
        train_small(tmp_path / "missing", tmp_path / "run", wandb="dvdp")
    monkeypatch.undo()
