"""diffusers' UNets, called as the process calls a network."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dvdp.diffusion.wrappers import Wrapper
from dvdp.fusion import graph_key
from dvdp.runs.pretrained import reduction_of_config

UNET_CLASSES = ("UNet2DModel", "UNet2DConditionModel")
STATES = "encoder_hidden_states"
_ADDED = ("text_embeds", "time_ids")  # Stable Diffusion XL's


def inputs_of(config: Mapping[str, Any]) -> dict[str, tuple[int | None, ...]]:
    """The conditioning that a UNet needs, by its shape for one image. None is any length."""
    inputs: dict[str, tuple[int | None, ...]] = {}
    if features := config.get("encoder_hid_dim") or config.get("cross_attention_dim"):
        inputs[STATES] = (None, features if isinstance(features, int) else features[0])
    if config.get("addition_embed_type") == "text_time":
        inputs |= dict.fromkeys(_ADDED, (None,))
    if (extra := config["in_channels"] - config["out_channels"]) > 0:
        inputs["hint"] = (extra, None, None)
    return inputs


class DiffusersUNet(nn.Module, Wrapper):
    """A `UNet2DModel` or `UNet2DConditionModel`. `hint` joins its input, as further channels."""

    wraps = "unet"

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        self.reduction = reduction_of_config(unet.config)
        embeddings = unet.config.num_class_embeds
        self.null_label = embeddings - 1 if embeddings else None

    def graph_key(self) -> Hashable | None:
        return graph_key(self.unet)

    def forward(
        self,
        u: Tensor,
        t: Tensor,
        labels: Tensor | None = None,
        hint: Tensor | None = None,
        **conditioning: Any,
    ) -> Tensor:
        if hint is not None:
            hint = nn.functional.adaptive_avg_pool2d(hint.to(u.dtype), (u.shape[2], u.shape[3]))
            u = torch.cat([u, hint.expand(len(u), -1, -1, -1)], 1)
        if STATES not in conditioning and (shape := inputs_of(self.unet.config).get(STATES)):
            conditioning[STATES] = u.new_zeros(len(u), 1, shape[1] or 1)  # as dropout gives it
        if added := {name: conditioning.pop(name) for name in _ADDED if name in conditioning}:
            conditioning["added_cond_kwargs"] = added
        return self.unet(u, t, class_labels=labels, return_dict=False, **conditioning)[0]
