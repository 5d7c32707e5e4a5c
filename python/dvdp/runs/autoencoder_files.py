"""Finds an `AutoencoderKL` or a `VQModel`: in a folder, on the hub, or as one weights file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dvdp.common.progress import say
from dvdp.runs.pretrained import diffusers_class, find_config, load_pretrained

# Each class, with the folders in which pipelines keep it.
_PLACES = [
    (kind, name) for name in ("vae", "vqvae", "movq") for kind in ("AutoencoderKL", "VQModel")
]
_PREFIXES = ("", "first_stage_model.", "vae.")  # The last two are those of whole checkpoints.
_PARTS = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.", "quantize.")
_SD_SCALING = 0.18215


def _is_single_file(source: str) -> bool:
    return source.lower().endswith(".safetensors") or Path(source).expanduser().is_file()


def _place(source: str) -> tuple[str, str, dict[str, Any]]:
    problems = []
    for kind, subfolder in _PLACES:
        try:
            return kind, subfolder, find_config(kind, source, subfolder)[0]
        except OSError as error:
            problems.append(str(error))
    raise OSError(problems[0].replace("AutoencoderKL", "AutoencoderKL or VQModel", 1))


def autoencoder_config(source: str) -> dict[str, Any]:
    if _is_single_file(source):
        return _read_file(Path(source).expanduser(), shapes_only=True)[0]
    return _place(source)[2]


def load_autoencoder(source: str) -> Any:
    if not _is_single_file(source):
        kind, subfolder, _ = _place(source)
        return load_pretrained(kind, source, subfolder)
    config, state = _read_file(Path(source).expanduser())
    # diffusers renames the layers of its earlier releases only when it reads a folder.
    with TemporaryDirectory(prefix="dvdp-vae-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(state, Path(folder, "diffusion_pytorch_model.safetensors"))
        model, report = diffusers_class(config["_class_name"]).from_pretrained(
            folder, output_loading_info=True, low_cpu_mem_usage=False, ignore_mismatched_sizes=True
        )
    if any(report.values()):
        raise ValueError(_unknown(source))
    model.register_to_config(_name_or_path="")
    return model.float()


def _unknown(source: object) -> str:
    return (
        f"{source} is not an AutoencoderKL or VQModel that we know: put its config.json beside it"
    )


def _read_file(path: Path, shapes_only: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config, and the weights under diffusers' names."""
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            prefix = next((p for p in _PREFIXES if f"{p}decoder.conv_in.weight" in keys), None)
            if prefix is None:
                raise ValueError(f"{path} holds no autoencoder")
            state = {
                key.removeprefix(prefix): torch.empty(
                    file.get_slice(key).get_shape(), device="meta"
                )
                if shapes_only
                else file.get_tensor(key)
                for key in keys
                if key.startswith(tuple(prefix + part for part in _PARTS))
            }
    except SafetensorError as error:
        raise ValueError(f"{path} is not a .safetensors file: {error}") from error
    try:
        if levels := _count(state, r"encoder\.down\.(\d+)"):
            state = _from_ldm(state, levels)
        config = _config_of(state)
    except KeyError as error:
        raise ValueError(_unknown(path)) from error
    if (beside := path.with_name("config.json")).exists():
        stated = json.loads(beside.read_bytes())
        if stated.get("_class_name") == config["_class_name"]:
            return stated, state
    # No shape shows the number of groups, which is 32 unless a config says otherwise.
    if any(width % 32 for width in config["block_out_channels"]):
        raise ValueError(_unknown(path))
    if not shapes_only:
        say(f"{path} has no config.json beside it: scaling latents by {config['scaling_factor']}")
    return config, state


def _count(state: Mapping[str, Tensor], numbered: str) -> int:
    return len({match[1] for key in state if (match := re.match(numbered, key))})


def _from_ldm(state: dict[str, Tensor], levels: int) -> dict[str, Tensor]:
    """Weights under the names of the original latent diffusion code."""
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    blocks = dict.fromkeys(("down_block_types", "up_block_types"), [""] * levels)
    renamed = convert_ldm_vae_checkpoint(state, blocks)
    renamed |= {key: state[key] for key in state if key.startswith("quantize.")}
    if len(renamed) < len(state):
        raise KeyError("it has layers that diffusers' classes lack")
    return {key: tensor.contiguous() for key, tensor in renamed.items()}


def _config_of(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The architecture that the weights' shapes imply."""
    levels = _count(state, r"encoder\.down_blocks\.(\d+)")
    widths = [len(state[f"encoder.down_blocks.{n}.resnets.0.conv1.bias"]) for n in range(levels)]
    channels = state["decoder.conv_in.weight"].shape[1]
    config = {
        "in_channels": state["encoder.conv_in.weight"].shape[1],
        "out_channels": len(state["decoder.conv_out.bias"]),
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
        "block_out_channels": widths,
        "layers_per_block": _count(state, r"encoder\.down_blocks\.0\.resnets\.(\d+)"),
        "latent_channels": channels,
        "mid_block_add_attention": any(".mid_block.attentions." in key for key in state),
        "scaling_factor": 1.0,
    }
    if (codes := state.get("quantize.embedding.weight")) is not None:
        count, width = codes.shape
        return config | {
            "_class_name": "VQModel",
            "num_vq_embeddings": count,
            "vq_embed_dim": width,
        }
    return config | {
        "_class_name": "AutoencoderKL",
        "use_quant_conv": "quant_conv.bias" in state,
        "use_post_quant_conv": "post_quant_conv.bias" in state,
        "scaling_factor": _SD_SCALING if channels == 4 else 1.0,
    }
