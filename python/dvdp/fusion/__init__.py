"""Puts our kernels into diffusers models, by giving their layers subclasses of their own classes.

No parameter is touched or copied, so whatever changes a weight is seen by the next call.
"""

from collections import Counter
from collections.abc import Hashable
from types import MethodType
from typing import Any, TypeVar

from torch import nn

import dvdp_kernels as dk
from dvdp.fusion.layers import FirstConv2d, LastConv2d, is_stock_call, stock_class
from dvdp_kernels import runtime

__all__ = ["Report", "fuse", "fusion_report", "graph_key", "stock_class", "unfuse"]

Fusable = TypeVar("Fusable")

_MODELS = ("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "VQModel", "ControlNetModel")
_LAYERS = {nn.Conv2d: dk.nn.Conv2d, nn.Linear: dk.nn.Linear, nn.GroupNorm: dk.nn.GroupNorm}
_ENDS = {"conv_in": FirstConv2d, "conv_out": LastConv2d}


def fuse(model: Fusable) -> Fusable:
    """Makes a diffusers model, or each one in a pipeline or a wrapper, faster in place."""
    networks = _networks(model)
    if not networks and not any(map(_is_ours, _layers(model).values())):
        raise TypeError(
            f"cannot fuse {type(model).__name__}: it neither is nor holds diffusers' "
            f"{', '.join(_MODELS[:-1])} or {_MODELS[-1]}"
        )
    for network in networks:
        from dvdp.fusion.blocks import BLOCKS  # diffusers is optional

        for name, layer in network.named_modules():
            end = _ENDS.get(name.rpartition(".")[2]) if type(layer) is nn.Conv2d else None
            if fused := end or _LAYERS.get(type(layer)) or BLOCKS.get(type(layer)):
                _become(layer, fused)
    return model


def unfuse(model: Fusable) -> Fusable:
    """Undoes `fuse`, in place."""
    for network in _networks(model):
        for layer in filter(_is_ours, network.modules()):
            _become(layer, stock_class(type(layer)))
    return model


class Report(dict[str, str | None]):
    """By name, None for each layer or block that is fused, and for each other the reason."""

    def __str__(self) -> str:
        counts, first = Counter(self.values()), {why: name for name, why in reversed(self.items())}
        lines = [f"{counts.pop(None, 0)} of {len(self)} layers and blocks are fused"]
        lines += [f"{n} not, such as {first[why]}: {why}" for why, n in counts.most_common()]
        return "\n".join(lines)


def fusion_report(model: Any) -> Report:
    """What is fused in `model` as it is now, on its device and in its dtype."""
    report, inside = Report(), {m for net in _networks(model) for m in net.modules()}
    for name, layer in _layers(model).items():
        if _is_ours(layer):
            report[name] = layer.why_not_fused()  # type: ignore[operator]
        elif next(layer.parameters(recurse=False), None) is None and not _is_a_block(layer):
            continue
        elif layer not in inside:
            report[name] = "it is in no model that fuse knows"
        elif type(layer) in _LAYERS or _is_a_block(layer, exactly=True):
            report[name] = "it was added or unfused since the last call of fuse"
        else:
            report[name] = f"{type(layer).__name__} has no fused form"
    return report


def graph_key(model: nn.Module) -> Hashable | None:
    """What a CUDA graph of a fused model depends on, or None if it may not be captured."""
    layers = [*model.modules()]
    if runtime.has_global_hooks() or not any(map(_is_ours, layers)):
        return None
    key: list[Any] = []
    for layer in layers:
        own = vars(layer)
        processor = type(own.get("processor", layer)).__module__
        if not (is_stock_call(layer) and processor.startswith(("torch.nn.", "diffusers.", "dvdp"))):
            return None
        if layer.training and own.get("gradient_checkpointing"):  # It reads the generator's state.
            return None
        key.append(type(layer))
        key += [v for v in own.values() if type(v) in (bool, int, float, str, tuple)]
        key.append(type(own.get("processor")))
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) not in runtime.PLAIN_TYPES:
            return None
        key += tensor.data_ptr(), tensor.dtype, tensor.stride()
    return tuple(key)


def _layers(model: Any) -> dict[str, nn.Module]:
    parts = {"": model} if isinstance(model, nn.Module) else getattr(model, "components", {})
    return {
        name: layer
        for prefix, part in parts.items()
        if isinstance(part, nn.Module)
        for name, layer in part.named_modules(prefix=prefix)
    }


def _networks(model: Any) -> list[nn.Module]:
    return [
        layer
        for layer in _layers(model).values()
        if any(_is_of_diffusers(kind) and kind.__name__ in _MODELS for kind in type(layer).__mro__)
    ]


def _is_of_diffusers(kind: type) -> bool:
    return kind.__module__.startswith("diffusers.")


def _is_ours(layer: nn.Module) -> bool:
    return stock_class(type(layer)) is not type(layer)


def _is_a_block(layer: nn.Module, *, exactly: bool = False) -> bool:
    if not any(map(_is_of_diffusers, type(layer).__mro__)):
        return False
    from dvdp.fusion.blocks import BLOCKS

    return type(layer) in BLOCKS if exactly else isinstance(layer, tuple(BLOCKS))


def _become(layer: nn.Module, kind: type[nn.Module]) -> None:
    forward = MethodType(type(layer).forward, layer)
    layer.__class__ = kind
    # accelerate's hooks keep the method that they wrap, even once they are removed.
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value == forward:
            vars(layer)[name] = MethodType(kind.forward, layer)
