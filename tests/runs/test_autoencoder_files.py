import re

import pytest
import torch
from safetensors.torch import save_file

from dvdp.runs.latents import Autoencoder, vae_reduction

diffusers = pytest.importorskip("diffusers")

CPU = torch.device("cpu")
IMAGES = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
# From diffusers' names to those of the latent diffusion code, for two levels.
LDM_NAMES = {
    r"down_blocks\.(\d)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
    r"up_blocks\.0\.resnets": "up.1.block",
    r"up_blocks\.1\.resnets": "up.0.block",
    r"up_blocks\.0\.upsamplers\.0": "up.1.upsample",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
    "group_norm": "norm",
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
}


def autoencoder(kind, **options):
    torch.manual_seed(0)
    sizes = {"block_out_channels": (32, 64), "scaling_factor": 1.0, "latent_channels": 3}
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    }
    model = getattr(diffusers, kind)(**sizes | blocks | options)
    return model.half().float().eval().requires_grad_(False)


def half_precision_folder(model, root):
    model.half().save_pretrained(root / "vqvae", variant="fp16")
    return root


def diffusers_file(model, root):
    save_file(model.half().state_dict(), root / "a.safetensors")
    return root / "a.safetensors"


def whole_checkpoint(model, root):
    state = {"model.diffusion_model.out.bias": torch.zeros(1)}
    for key, tensor in model.state_dict().items():
        for pattern, name in LDM_NAMES.items():
            key = re.sub(pattern, name, key)
        is_projection = "attn" in key and tensor.ndim == 2
        state[f"first_stage_model.{key}"] = tensor[..., None, None] if is_projection else tensor
    save_file(state, root / "a.safetensors")
    return root / "a.safetensors"


@pytest.mark.parametrize("kind", ["AutoencoderKL", "VQModel"])
@pytest.mark.parametrize("save", [half_precision_folder, diffusers_file, whole_checkpoint])
def test_an_autoencoder_opens_however_it_was_saved(kind, save, tmp_path):
    model = autoencoder(kind, **{"vq_embed_dim": 5} if kind == "VQModel" else {})
    encoded = model.encode(IMAGES)
    expected = encoded.latents if kind == "VQModel" else encoded.latent_dist.mean
    decoded = model.decode(expected).sample.clamp(-1, 1)
    vae = Autoencoder(source := save(model, tmp_path), CPU)
    assert (vae_reduction(str(source)), vae.latent_shape((3, 8, 8))) == (2, expected.shape[1:])
    torch.testing.assert_close(vae.encode(IMAGES)[:, 0], expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(vae.decode(expected), decoded, rtol=0, atol=1e-4)


def test_a_file_takes_the_config_beside_it(tmp_path):
    model = autoencoder("AutoencoderKL", norm_num_groups=4, scaling_factor=3.0)
    model.save_pretrained(tmp_path)
    vae = Autoencoder(tmp_path / "diffusion_pytorch_model.safetensors", CPU)
    expected = 3 * model.encode(IMAGES).latent_dist.mean
    torch.testing.assert_close(vae.encode(IMAGES)[:, 0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"weight": torch.zeros(1)}, "holds no autoencoder"),
        (lambda state: state | {"decoder.more": torch.zeros(1)}, "config.json beside it"),
        (lambda state: {k: v for k, v in state.items() if "norm2" not in k}, "config.json"),
    ],
)
def test_a_file_that_would_load_in_part_is_refused(change, message, tmp_path):
    save_file(change(autoencoder("AutoencoderKL").state_dict()), tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=message):
        Autoencoder(tmp_path / "a.safetensors", CPU)
