"""A DINOv2 small enough for tests, with random weights."""

import pytest
import torch


def save_dinov2(folder, seed=0):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torchmetrics")
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=56
    )
    config.initializer_range = 0.2
    transformers.Dinov2Model(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def saved_dinov2(tmp_path_factory):
    return save_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture
def dinov2(saved_dinov2, feature_cache):
    return saved_dinov2


@pytest.fixture
def feature_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("dvdp.evaluation.features.cache_folder", lambda: tmp_path / "features")
    return tmp_path / "features"
