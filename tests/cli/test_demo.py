import pytest
from PIL import Image

import dvdp_kernels as dk
from dvdp.cli import main
from small_runs import contents, saved_steps


def test_the_demo_draws_both_pictures_and_runs_again(tmp_path, capsys):
    pytest.importorskip("mlxtend")
    demo = ["demo", "--out", str(tmp_path), "--device", "cpu"]
    assert main([*demo, "--steps", "2"]) == 0
    assert f"running on the {dk.backend_for('cpu')} backend" in capsys.readouterr().out
    assert Image.open(tmp_path / "digits.png").size == (1014, 606)
    assert Image.open(tmp_path / "growth.png").size == (1014, 96)
    assert Image.open(tmp_path / "completed.png").size == (1014, 300)
    (tmp_path / "run/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for refused in ("--minutes=-1", "--minutes=nan", "--steps=0", "--device=abacus"):
        assert main([*demo, refused]) == 1
    assert contents(tmp_path) == before
    assert main([*demo, "--minutes", "0"]) == 0
    assert saved_steps(tmp_path / "run") == [1]
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_the_demo_replaces_only_its_own_files(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "would overwrite" in capsys.readouterr().err
