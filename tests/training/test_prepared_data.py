"""Captions, latents and held-out images, as the training loop receives them."""

import json
import shutil

import numpy as np
import pytest
import torch

import dvdp
from dvdp.common.ranks import Ranks
from dvdp.runs.captions import TextEncoder
from dvdp.runs.folder import RunFolder
from dvdp.training.batches import load_batches
from dvdp.training.data import prepare_data
from image_files import png, write_files, write_tar
from small_runs import (
    SMALL,
    assert_same_state,
    random_images,
    small_config,
    torchrun,
    train_small,
)

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")

from tiny_diffusers import tiny_stable_diffusion, tiny_vae  # noqa: E402

CPU = torch.device("cpu")
CAPTIONS = ["a", "b a", "", "a"]
# Each image is filled with a number that tells which it is.
NUMBERED = np.arange(100, 120, dtype=np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
UNSIZED = {name: value for name, value in SMALL.items() if name != "size"}


def prepared(data, folder, takes=(), **settings):
    folder.mkdir(exist_ok=True)
    config, ranks = small_config(**settings), Ranks(CPU)
    found = prepare_data(data, config, RunFolder(folder), ranks, None, False, takes)
    return found, list(load_batches(found.images, config, ranks, range(10)))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    made = tiny_stable_diffusion()
    made.save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return made, folder


def captioned_shard(root):
    members = {f"{n}.png": png(NUMBERED[n]) for n in range(4)}
    return write_tar(root / "a.tar", members | {f"{n}.txt": c for n, c in enumerate(CAPTIONS)})


def captioned_pairs(root):
    return list(zip(NUMBERED, CAPTIONS, strict=False))


@pytest.mark.parametrize("make", [captioned_shard, captioned_pairs])
@pytest.mark.parametrize("cache_gb", [1, 2e-7])
def test_captions_become_the_pipelines_own_embeddings(make, cache_gb, pipeline, tmp_path):
    made, folder = pipeline
    with torch.no_grad():
        expected = made.encode_prompt(CAPTIONS, CPU, 1, False)[0]
    settings = {"text_encoder": folder, "cache_gb": cache_gb}
    found, batches = prepared(
        make(tmp_path), tmp_path / "run", ["encoder_hidden_states"], **settings
    )
    for images, _, conditioning in batches:
        numbers = images[:, 0, 0, 0].long() - 100
        torch.testing.assert_close(conditioning, {"encoder_hidden_states": expected[numbers]})
    torch.testing.assert_close(found.null, {"encoder_hidden_states": expected[2]})


def test_a_captions_vector_is_the_mean_of_its_own_tokens(tmp_path):
    words = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=6, num_hidden_layers=1, **sizes)
    )
    model.eval().save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    found = TextEncoder(tmp_path, CPU).encode(["b", "a b a"], "embedding")
    torch.testing.assert_close(found[0], model(torch.tensor([[2, 5, 3]]))[0].mean((0, 1)))


def test_two_ranks_resume_on_captioned_shards_and_on_a_stream(pipeline, tmp_path):
    tiny_vae().save_pretrained(tmp_path / "vae")
    settings = SMALL | {"size": 16, "flip": True, "vae": str(tmp_path / "vae")}
    (tmp_path / "script.py").write_text(
        f"""
import os, dvdp, torch
os.chdir({str(tmp_path)!r})

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(3, 16, 16), "a b"[: n % 4]) for n in range(10))

for name, data in (("shard", {str(captioned_shard(tmp_path))!r}), ("stream", Stream())):
    for part, steps in (("whole", 4), ("parts", 3), ("parts", 4)):
        settings = {settings!r} | dict(text_encoder={str(pipeline[1])!r})
        dvdp.train(data, f"{{name}}-{{part}}", steps=steps, resume=True, **settings)
"""
    )
    torchrun(tmp_path / "script.py")
    for name in ("shard", "stream"):
        assert_same_state(tmp_path / f"{name}-whole", tmp_path / f"{name}-parts")


def test_a_captioned_run_needs_nothing_but_itself(pipeline, tmp_path):
    data, source = captioned_shard(tmp_path), shutil.copytree(pipeline[1], tmp_path / "encoder")
    train_small(data, tmp_path / "whole", steps=2, text_encoder=source)
    train_small(data, tmp_path / "parts", steps=1, text_encoder=source)
    for folder in (source, tmp_path / "parts/cache"):
        shutil.rmtree(folder)
    dvdp.train(data, tmp_path / "parts", steps=2, resume=True)
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("crop", ["center", "random"])
def test_a_vq_models_latents_are_those_of_the_crop_that_the_map_shows(crop, tmp_path):
    torch.manual_seed(0)
    model = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2, scaling_factor=2.0)
    model.eval().requires_grad_(False).save_pretrained(tmp_path / "vq")
    images = random_images(4, 8, 12, 3)
    np.savez(tmp_path / "a.npz", images=images, hint=images)
    settings = {"vae": tmp_path / "vq", "crop": crop, "flip": True}
    for latents, _, maps in prepared(tmp_path / "a.npz", tmp_path / "run", ["hint"], **settings)[1]:
        expected = 2 * model.encode(maps["hint"] * 2 - 1).latents
        torch.testing.assert_close(latents, expected, rtol=1e-3, atol=1e-4)


def test_stored_latents_are_noticed_and_keep_their_size_and_values(tmp_path):
    latents = np.random.default_rng(0).standard_normal((4, 4, 8, 16), np.float32)
    np.save(tmp_path / "a.npy", latents)
    (model := tiny_vae().requires_grad_(False)).save_pretrained(tmp_path / "vae")
    plain = dvdp.train(tmp_path / "a.npy", tmp_path / "plain", steps=1, **UNSIZED)
    run = dvdp.train(tmp_path / "a.npy", tmp_path / "run", steps=1, vae=tmp_path / "vae", **UNSIZED)
    assert_same_state(tmp_path / "plain", tmp_path / "run")
    drawn = plain.sample(1)
    assert drawn.shape == (1, 4, 8, 16)
    assert drawn.abs().max() > 1.1
    decoded = model.decode(drawn / 0.5 + 0.3).sample.clamp(-1, 1)
    torch.testing.assert_close(run.sample(1), decoded, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="latents are never resized"):
        train_small(tmp_path / "a.npy", tmp_path / "small")


def test_held_out_images_are_never_trained_on(tmp_path):
    found, batches = prepared(NUMBERED, tmp_path, holdout=3)
    held = set(found.validation.images[:, 0, 0, 0].tolist())
    seen = {number for batch in batches for number in batch.images[:, 0, 0, 0].tolist()}
    assert (len(held), held & seen, held | seen) == (3, set(), set(range(100, 120)))


def test_a_held_out_split_has_the_classes_and_range_of_training(tmp_path):
    for split, labels, top in (("train", "abc", 255), ("val", "cc", 1)):
        values = [np.full((8, 8), top, np.float32)] * len(labels)
        rows = [json.dumps({"file_name": f"{n}.tif", "label": c}) for n, c in enumerate(labels)]
        folder = write_files(tmp_path / "data" / split, values, ".tif")
        (folder / "metadata.jsonl").write_text("\n".join(rows))
    found, _ = prepared(tmp_path / "data", tmp_path / "run", split="train", val_split="val")
    assert found.validation.labels.tolist() == [2, 2]
    torch.testing.assert_close(found.validation.images, torch.full((2, 3, 8, 8), 2 / 255 - 1))
