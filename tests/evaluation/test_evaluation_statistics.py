# ruff: noqa: F811
import hashlib

import numpy as np
import pytest
import torch
from test_evaluation import evaluations
from test_evaluation_features import inception_file  # noqa: F401

import dvdp
from dvdp.cli import main
from dvdp.evaluation import features as evaluation_features
from small_runs import random_images, train_small
from tiny_features import dinov2, feature_cache, saved_dinov2  # noqa: F401

SAMPLES = random_images(20, seed=1)
WHOLE = np.concatenate([random_images(10), random_images(30, seed=2) // 2])


def statistics(source):
    network = evaluation_features.load_features(source, torch.device("cpu"))
    features = network.of([torch.from_numpy(WHOLE).permute(0, 3, 1, 2)], 40, "").double().numpy()
    return {"mu": features.mean(0), "sigma": np.cov(features, rowvar=False)}


def test_stored_statistics_stand_for_the_whole_reference(dinov2, tmp_path, capsys):
    np.savez(tmp_path / "both.npz", WHOLE[:10], **statistics(dinov2))
    np.savez_compressed(tmp_path / "alone.npz", **statistics(dinov2))
    whole, part, both, alone = (
        dvdp.evaluate(SAMPLES, reference, features=dinov2)
        for reference in (WHOLE, WHOLE[:10], tmp_path / "both.npz", tmp_path / "alone.npz")
    )
    assert whole["frechet"] != pytest.approx(part["frechet"], rel=0.1)
    assert [both["frechet"], alone["frechet"]] == pytest.approx([whole["frechet"]] * 2, rel=1e-3)
    assert (both["kid"], alone["kid"]) == (pytest.approx(part["kid"]), None)
    assert (both["reference_statistics"], part["reference_statistics"]) == (True, False)

    settings = {"eval_every": 1, "eval_count": 5, "eval_features": dinov2}
    train_small(WHOLE, tmp_path / "run", steps=1, eval_data=tmp_path / "both.npz", **settings)
    line = f"eval {tmp_path}/run {tmp_path}/alone.npz --count 5 --features {dinov2}"
    assert main(line.split()) == 0
    out = capsys.readouterr().out
    assert float(out.split("\n")[0].split()[-1]) == pytest.approx(
        evaluations(tmp_path / "run")[0]["frechet"], abs=0.02
    )
    assert "stored statistics" in out
    assert main([*line.split(), "--bound"]) == 1
    assert "only statistics" in capsys.readouterr().err


def test_statistics_of_another_network_are_not_used(dinov2, tmp_path, capsys):
    other = {"mu": np.zeros(5), "sigma": np.eye(5)}
    np.savez(tmp_path / "both.npz", WHOLE, **other)
    assert not dvdp.evaluate(SAMPLES, tmp_path / "both.npz", features=dinov2)[
        "reference_statistics"
    ]
    assert "only the file's images are used" in capsys.readouterr().err
    np.savez(tmp_path / "alone.npz", **other)
    with pytest.raises(ValueError, match="of 5 features, and this network has 16"):
        dvdp.evaluate(SAMPLES, tmp_path / "alone.npz", features=dinov2)


def test_a_part_of_the_reference_does_not_give_plain_fid(inception_file, tmp_path, monkeypatch):
    digest = hashlib.sha256(inception_file.read_bytes()).hexdigest()
    monkeypatch.setattr(evaluation_features, "CANONICAL_SHA256", digest)
    monkeypatch.setattr("dvdp.evaluation.scores.FID_SAMPLES", 20)
    np.savez(tmp_path / "both.npz", WHOLE, **statistics(inception_file))
    names = [
        dvdp.evaluate(SAMPLES, reference, features=inception_file, reference_count=5)[
            "frechet_name"
        ]
        for reference in (WHOLE, tmp_path / "both.npz")
    ]
    assert names == ["FID (part of the reference)", "FID"]
