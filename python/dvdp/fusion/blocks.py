"""diffusers' blocks, with their steps fused. Each decides at every call whether it may be.

They keep the names of their bases, by which diffusers and accelerate find them.
"""

import inspect
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models import attention_processor, resnet, upsampling
from diffusers.models.transformers import transformer_2d
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp.fusion.layers import is_stock_call, kernels_take, laid_out, stock_class
from dvdp_kernels import runtime
from dvdp_kernels.ops import attention, convolution, group_norm


class _Block(nn.Module):
    # The stock class's options in the newest diffusers that we have read.
    _OPTIONS: ClassVar[str]
    _unknown_options: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        options = [*inspect.signature(stock_class(cls).__init__).parameters][1:]
        cls._unknown_options = sorted({*options} - {*cls._OPTIONS.split()})

    def why_not_fused(self) -> str | None:
        if self._unknown_options:
            return f"this version of diffusers gives it a new option, {self._unknown_options[0]}"
        if not stock_class(type(self)).forward.__module__.startswith("diffusers."):
            return "its class has been patched"
        return "a hook watches all layers" if runtime.has_global_hooks() else self._obstacle()

    def _obstacle(self) -> str | None:
        raise NotImplementedError


def _fuses(block: Any, x: Any) -> bool:
    """An offloading hook may still call a block's `forward` after it is unfused."""
    return kernels_take(x) and isinstance(block, _Block) and block.why_not_fused() is None


def _is_plain(layer: nn.Module, kind: type) -> bool:
    """Whether we may do this layer's work without calling it."""
    return type(layer) is kind and is_stock_call(layer)


def _keeps_size(conv: Any) -> bool:
    if not _is_plain(conv, dk.nn.Conv2d) or type(conv.weight) not in runtime.PLAIN_TYPES:
        return False
    geometry = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups)
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"


def _add(h: Tensor, bias: Tensor | None, residual: Tensor, divisor: float, owned: bool) -> Tensor:
    """`(h + bias + residual) / divisor`. If `owned`, no hook has seen `h`."""
    quick = h.dtype is residual.dtype and h.shape == residual.shape and not torch.is_grad_enabled()
    total = group_norm.add_up(h, bias, residual) if quick and bias is not None else None
    if total is None:
        total = h.add_(residual) if quick and owned else h + residual
        if bias is not None:
            total += bias[:, None, None]
    return total if divisor == 1 else total / divisor


class ResnetBlock2D(_Block, resnet.ResnetBlock2D):  # type: ignore[misc]
    _OPTIONS = """in_channels out_channels conv_shortcut dropout temb_channels groups groups_out
        pre_norm eps non_linearity skip_time_act time_embedding_norm kernel output_scale_factor
        use_in_shortcut up down conv_shortcut_bias conv_2d_out_channels"""

    def _obstacle(self: Any) -> str | None:
        if type(self.nonlinearity) is not nn.SiLU:
            return f"its activation is {type(self.nonlinearity).__name__}, not SiLU"
        norms = all(_is_plain(norm, dk.nn.GroupNorm) for norm in (self.norm1, self.norm2))
        if norms and is_stock_call(self.nonlinearity) and _is_plain(self.dropout, nn.Dropout):
            return None
        return "a normalization, activation or dropout in it is hooked, offloaded or replaced"

    def forward(self: Any, input_tensor: Any, temb: Any, *args: Any, **kwargs: Any) -> Any:
        x, modulates = input_tensor, self.time_embedding_norm == "scale_shift"
        timed = self.time_emb_proj is not None
        usual = not (args or kwargs) and (timed or (temb is None and not modulates))
        if not (usual and _fuses(self, x) and x.dim() == 4):
            return resnet.ResnetBlock2D.forward(self, x, temb, *args, **kwargs)

        x = laid_out(x)
        if resample := self.upsample or self.downsample:
            h, x = self.conv1(laid_out(resample(self.norm1(x, silu=True)))), laid_out(resample(x))
            bias = None
        else:
            h, bias = _convolve(self.conv1, _normalise(self.norm1, x, self.conv1))
        options: dict[str, Any] = {}
        if timed:
            time = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))
            time = time.expand(len(x), -1)
            if modulates:
                options["scale"], options["shift"] = time.chunk(2, 1)
            elif self.time_embedding_norm == "default":
                bias = time if bias is None else time + bias
        if self.dropout.training and self.dropout.p:
            options["dropout"] = self.dropout.p
        h = _normalise(self.norm2, h, self.conv2, x_bias=bias, **options)
        h, bias = _convolve(self.conv2, h)
        if self.conv_shortcut is not None:
            x = self.conv_shortcut(x)
        return _add(h, bias, x, self.output_scale_factor, _is_plain(self.conv2, dk.nn.Conv2d))


def _normalise(norm: Any, x: Tensor, conv: Any, **options: Any) -> Tensor:
    """`silu(norm(x))`. With gradients the op convolves too, and so need not store that."""
    if torch.is_grad_enabled() and _keeps_size(conv):
        options["conv_weight"] = conv.weight
    return norm(x, silu=True, **options)  # type: ignore[no-any-return]


def _convolve(conv: Any, h: Tensor) -> tuple[Tensor, Tensor | None]:
    """Completes `_normalise`, once its input is free. The next step must add the bias returned."""
    if torch.is_grad_enabled():
        return (h, conv.bias) if _keeps_size(conv) else (conv(h), None)
    if _adds_bias_freely(h) or not _keeps_size(conv):
        return conv(h), None
    return F.conv2d(h, conv.weight, padding=1), conv.bias


def _adds_bias_freely(x: Tensor) -> bool:
    """A CPU's convolution does; cuDNN's takes another pass."""
    return x.is_cpu


class Upsample2D(_Block, upsampling.Upsample2D):  # type: ignore[misc]
    _OPTIONS = """channels use_conv use_conv_transpose out_channels name kernel_size padding
        norm_type eps elementwise_affine bias interpolate"""

    def _obstacle(self: Any) -> str | None:
        if self.use_conv_transpose or not (self.use_conv and self.interpolate) or self.norm:
            return "it is not nearest-neighbor upsampling followed by a convolution"
        if not _keeps_size(self.conv if self.name == "conv" else self.Conv2d_0):
            return "its convolution is hooked, offloaded, adapted or not a zero-padded 3×3"
        return None

    def forward(
        self: Any, hidden_states: Any, output_size: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        x = hidden_states
        if not (args or kwargs) and _fuses(self, x) and x.shape[1:-2] == (self.channels,):
            conv = self.conv if self.name == "conv" else self.Conv2d_0
            doubles = output_size is None or [*output_size] == [2 * side for side in x.shape[2:]]
            if doubles and (y := convolution.enlarge(x, conv.weight, conv.bias)) is not None:
                return y
        return upsampling.Upsample2D.forward(self, x, output_size, *args, **kwargs)


class Attention(_Block, attention_processor.Attention):  # type: ignore[misc]
    _OPTIONS = """query_dim cross_attention_dim heads kv_heads dim_head dropout bias
        upcast_attention upcast_softmax cross_attention_norm cross_attention_norm_num_groups qk_norm
        added_kv_proj_dim added_proj_bias norm_num_groups spatial_norm_dim out_bias scale_qk
        only_cross_attention eps rescale_output_factor residual_connection
        _from_deprecated_attn_block processor out_dim out_context_dim context_pre_only pre_only
        elementwise_affine is_causal"""

    def _obstacle(self: Any) -> str | None:
        processor = type(self.processor)
        if processor is not attention_processor.AttnProcessor2_0:
            return f"it runs its own processor, {processor.__name__}"
        if processor.__call__.__module__ != processor.__module__:
            return "its processor's class has been patched"
        if self.spatial_norm or self.norm_cross or self.norm_q or self.norm_k:
            return "it has a spatial norm, or normalizes its queries, keys or context"
        return None

    def forward(
        self: Any,
        hidden_states: Any,
        encoder_hidden_states: Any = None,
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, context = hidden_states, encoder_hidden_states
        # Only a spatial norm reads `temb`.
        if attention_mask is not None or kwargs.keys() - {"temb"} or not _fuses(self, x):
            if isinstance(self, _Block):  # torch.compile cannot trace the line below.
                return super().forward(x, context, attention_mask, **kwargs)
            return attention_processor.Attention.forward(self, x, context, attention_mask, **kwargs)
        x = laid_out(x)
        tokens = x.flatten(2).mT if x.dim() == 4 else x
        if (norm := self.group_norm) is not None:
            # A keyword keeps the result in the input's dtype under autocast.
            keywords = {"silu": False} if _is_plain(norm, dk.nn.GroupNorm) else {}
            tokens = norm(tokens.mT, **keywords).mT
        context = tokens if context is None else context
        parts = self.to_q(tokens), self.to_k(context), self.to_v(context)
        h = attention.attend_to(*(part.unflatten(2, (self.heads, -1)) for part in parts))
        h = self.to_out[1](self.to_out[0](h))
        h = h.mT.unflatten(2, x.shape[2:]) if x.dim() == 4 else h
        if self.residual_connection:
            return _add(h, None, x, self.rescale_output_factor, False)
        return h if self.rescale_output_factor == 1 else h / self.rescale_output_factor


class Transformer2DModel(transformer_2d.Transformer2DModel):  # type: ignore[misc]
    """The stock class makes its result contiguous, and the next block would undo that."""

    def why_not_fused(self) -> str | None:
        return None

    def _get_output_for_continuous_inputs(
        self, hidden_states: Tensor, residual: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not kernels_take(residual):
            stock = super()._get_output_for_continuous_inputs
            return stock(hidden_states, residual, *args, **kwargs)
        linear = self.use_linear_projection
        h = self.proj_out(hidden_states) if linear else hidden_states
        h = h.unflatten(1, residual.shape[2:]).permute(0, 3, 1, 2)
        return (h if linear else self.proj_out(h)) + residual


BLOCKS: dict[type, type[nn.Module]] = {
    stock_class(block): block
    for block in (ResnetBlock2D, Upsample2D, Attention, Transformer2DModel)
}
