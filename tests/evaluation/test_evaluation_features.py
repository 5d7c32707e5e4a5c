# ruff: noqa: F811
import hashlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import dvdp
from dvdp.evaluation import features as evaluation_features
from dvdp.evaluation.class_token import class_token
from dvdp.evaluation.features import load_features
from small_runs import random_images
from tiny_features import dinov2, feature_cache, save_dinov2, saved_dinov2  # noqa: F401

CPU = torch.device("cpu")
LIBRARY = "torch_fidelity.feature_extractor_inceptionv3"


def features_of(source, images):
    batch = torch.from_numpy(images).permute(0, 3, 1, 2)
    return load_features(source, CPU).of([batch], len(batch), "")


@pytest.mark.parametrize("shape", [(32, 48), (500, 300)])
def test_dinov2_sees_what_pillow_would_give_it(dinov2, shape):
    from transformers import Dinov2Model

    images = random_images(2, *shape, 3) // 2 + 64
    resized = [Image.fromarray(i).resize((224, 224), Image.Resampling.BICUBIC) for i in images]
    pixels = (np.stack(resized) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    outputs = Dinov2Model.from_pretrained(dinov2)(torch.tensor(pixels).float().permute(0, 3, 1, 2))
    expected = outputs.last_hidden_state[:, 0].detach()
    torch.testing.assert_close(features_of(dinov2, images), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Dinov2", {}), ("Dinov2", {"use_swiglu_ffn": True}), ("Dinov2WithRegisters", {})],
)
def test_the_class_token_is_that_of_transformers(kind, options):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes, **options)
    model = getattr(transformers, f"{kind}Model")(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    pixels = torch.randn(3, 3, 42, 42)
    torch.testing.assert_close(class_token(model, pixels), model(pixels).pooler_output)


def test_the_cache_goes_by_pixels_and_weights(dinov2, feature_cache, tmp_path, monkeypatch):
    titles, of = [], evaluation_features.Features.of
    monkeypatch.setattr(
        evaluation_features.Features, "of", lambda *given: titles.append(given[-1]) or of(*given)
    )

    def computed(reference, features=dinov2):
        titles.clear()
        scores = dvdp.evaluate(random_images(4, seed=1), reference, features=features)
        return "reference" in titles, scores["frechet"]

    images = random_images(100)
    first = computed(images)
    np.savez_compressed(tmp_path / "moved.npz", images.transpose(0, 3, 1, 2))
    assert first[0]
    assert computed(tmp_path / "moved.npz") == (False, first[1])
    (entry,) = feature_cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert computed(images) == first
    assert computed(images, save_dinov2(tmp_path / "other", seed=1))[0]
    images[2, 3, 4, 0] ^= 1
    assert computed(images)[0]


def test_a_cache_that_cannot_be_written_loses_no_score(dinov2, feature_cache, capsys):
    feature_cache.touch()
    assert dvdp.evaluate(random_images(5), random_images(5), features=dinov2)["recall"] == 1
    assert "not cached" in capsys.readouterr().err


def test_other_models_are_refused(dinov2, tmp_path):
    with pytest.raises(OSError, match="cannot load the features"):
        load_features(tmp_path, CPU)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ValueError, match="not a DINOv2"):
        load_features(tmp_path, CPU)


@pytest.mark.parametrize(
    ("module", "source", "extra"), [("transformers", ".", "eval"), (LIBRARY, "inception", "fid")]
)
def test_a_missing_library_names_its_extra(monkeypatch, module, source, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"dvdp-kernels\[{extra}\]"):
        load_features(source, CPU)


class SmallInception(torch.nn.Linear):
    def __init__(self, name, layers, path):
        super().__init__(3, 2)
        self.load_state_dict(torch.load(path))

    def forward(self, images):
        return (super().forward(images.float().mean((2, 3))),)


@pytest.fixture
def inception_file(tmp_path, monkeypatch, feature_cache):
    pytest.importorskip("torchmetrics.image.fid")
    path = tmp_path / "weights.pth"
    torch.save(torch.nn.Linear(3, 2).state_dict(), path)
    library = SimpleNamespace(
        URL_INCEPTION_V3=path.as_uri(), FeatureExtractorInceptionV3=SmallInception
    )
    monkeypatch.setitem(sys.modules, LIBRARY, library)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return path


def test_only_the_canonical_protocol_is_called_fid(inception_file, monkeypatch):
    def name(features, count=5):
        scores = dvdp.evaluate(random_images(count), random_images(5), features=features)
        return scores["frechet_name"]

    assert name(inception_file) == "Fréchet distance (not FID)"
    with pytest.raises(OSError, match=r"cannot download.*hash"):
        name("inception")
    digest = hashlib.sha256(inception_file.read_bytes()).hexdigest()
    monkeypatch.setattr(evaluation_features, "CANONICAL_SHA256", digest)
    monkeypatch.setattr("dvdp.evaluation.scores.FID_SAMPLES", 10)
    assert name(inception_file) == name("inception") == "FID-5"
    inception_file.unlink()
    assert name("inception", 10) == "FID"


@pytest.mark.parametrize("content", [{"other": torch.ones(1)}, Path("an object"), None])
def test_a_file_of_something_else_is_refused(inception_file, content):
    torch.save(content, inception_file) if content else inception_file.write_text("<html>")
    with pytest.raises(ValueError, match="does not hold the weights"):
        load_features(inception_file, CPU)


def test_scores_equal_those_of_torch_fidelity(tmp_path, monkeypatch, feature_cache):
    library = pytest.importorskip(LIBRARY)
    from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

    kind = library.FeatureExtractorInceptionV3
    with monkeypatch.context() as patch:
        patch.setattr(library, "load_state_dict_from_url", lambda *_, **__: None)
        patch.setattr(kind, "load_state_dict", lambda *_: None)
        network = kind("inception", ["2048"])
    torch.manual_seed(0)
    for weight in network.parameters():
        if weight.dim() == 4:
            torch.nn.init.kaiming_normal_(weight)
    torch.save(network.state_dict(), tmp_path / "random.pth")
    sets = random_images(4, 3, 32, 32), random_images(4, 3, 32, 32, seed=1) // 2
    statistics = [fid_features_to_statistics(network(torch.from_numpy(s))[0]) for s in sets]
    (expected,) = fid_statistics_to_metric(*statistics, False).values()
    scores = dvdp.evaluate(*sets, features=tmp_path / "random.pth", device="cpu")
    assert scores["frechet"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.network
def test_the_default_features_tell_pictures_apart(feature_cache):
    pytest.importorskip("transformers")
    noise, other = random_images(4, 32, 32, 3), random_images(4, 32, 32, 3, seed=1)
    stripes = np.repeat(other[:, :1], 32, 1)
    near, far = (dvdp.evaluate(samples, noise) for samples in (other, stripes))
    assert 0 < 3 * near["frechet"] < far["frechet"]
    assert "384 values (facebook/dinov2-small)" in near["features"]
