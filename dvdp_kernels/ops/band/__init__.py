"""The public band ops.

Tensors are `(..., H, W)`, batch first. `P x` replaces each 2×2 block by its mean, and
`D x = 2·avg_pool2d(x, 2)`. A gain `(a, b)` acts as `a·x + (b − a)·P x`; each half is a number or
a tensor of shape `()` or `(N,)`. The noise `z` is `noise` if given, else drawn in the kernel from
`key`, else from a key taken from torch's default generator.
"""

from numbers import Integral
from typing import Any

from torch import Tensor

from .dispatch import band_sum
from .library import LIBRARY
from .operands import Gain, Scalar, single_gain

__all__ = ["downsample", "q_sample", "reverse_step", "solver_step", "subspace_update", "upsample"]

_UNIT_GAIN = single_gain((1.0, 1.0))


def subspace_update(
    x: Tensor,
    gain: Gain,
    noise_gain: Gain | None = None,
    *,
    noise: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """`gain·x + noise_gain·z`."""
    if noise_gain is None:
        noise = key = None
    gains = (gain, None, None, noise_gain, None, None, None)
    return band_sum(("subspace_update", 0, 1), (x, None, None, noise, key), gains)[0]


def reverse_step(
    x: Tensor,
    model_out: Tensor,
    x_gain: Gain,
    out_gain: Gain,
    noise_gain: Gain | None = None,
    *,
    noise: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """`x_gain·x + out_gain·model_out + noise_gain·z`."""
    if noise_gain is None:
        noise = key = None
    gains = (x_gain, out_gain, None, noise_gain, None, None, None)
    return band_sum(("reverse_step", 0, 1), (x, model_out, None, noise, key), gains)[0]


def solver_step(
    x: Tensor,
    model_out: Tensor,
    estimate: tuple[Gain, Gain],
    x_gain: Gain,
    signal_gain: Gain,
    noise_gain: Gain | None = None,
    *,
    clip: Scalar | None = None,
    history: Tensor | None = None,
    history_gain: Gain | None = None,
    keep_signal: bool = False,
    noise: Tensor | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A step by way of a clipped estimate of the signal, for multistep solvers too::

        signal = clamp(estimate[0]·x + estimate[1]·model_out, −clip, clip)
        x_next = x_gain·x + signal_gain·signal + history_gain·history + noise_gain·z

    Returns `(x_next, signal)` with `keep_signal`, else `(x_next, None)`.
    """
    if noise_gain is None:
        noise = key = None
    if isinstance(clip, bool) or (isinstance(clip, float | int) and not clip >= 0):
        raise ValueError(f"solver_step: clip must be a bound of at least 0 or None, not {clip}")
    from_x, from_out = _two_gains("solver_step: estimate", estimate)
    bounds = None if clip is None else (-clip, clip)
    return band_sum(
        ("solver_step", 0, 2 if keep_signal else 1),
        (x, model_out, history, noise, key),
        (x_gain, signal_gain, history_gain, noise_gain, from_x, from_out, bounds),
    )


def q_sample(
    x0: Tensor,
    levels: int,
    signal_gain: Gain,
    noise_gain: Gain,
    *,
    target: tuple[Gain, Gain] | None = None,
    noise: Tensor | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(signal_gain·Dᵏx0 + noise_gain·z, z)`, with `k = levels`.

    With `target`, the second result is `target[0]·Dᵏx0 + target[1]·z`, as v-prediction needs.
    """
    from_x, from_z = (None, None) if target is None else _two_gains("q_sample: target", target)
    has_noise_already = target is None and noise is not None
    out, second = band_sum(
        ("q_sample", _plain_int(levels), 1 if has_noise_already else 2),
        (x0, None, None, noise, key),
        (signal_gain, None, None, noise_gain, from_x, from_z, None),
    )
    return out, (noise if has_noise_already else second)  # type: ignore[return-value]


def downsample(x: Tensor, levels: int = 1) -> Tensor:
    """`Dᵏx = 2ᵏ·avg_pool2d(x, 2ᵏ)`, with `k = levels`."""
    if levels == 0 and isinstance(x, Tensor):
        return x.clone()
    form = ("downsample", _plain_int(levels), 1)
    return band_sum(form, (x, None, None, None, None), _UNIT_GAIN)[0]


def upsample(
    x: Tensor,
    gain: Scalar = 1.0,
    noise_std: Scalar | None = None,
    *,
    noise: Tensor | None = None,
    key: Tensor | None = None,
) -> Tensor:
    """`gain·Dᵀx + noise_std·(z − P z)`, at twice the height and width."""
    if noise_std is None:
        noise = key = detail = None
    else:
        detail = (noise_std, 0.0)
    gains = ((gain, gain), None, None, detail, None, None, None)
    return band_sum(("upsample", 0, 1), (x, None, None, noise, key), gains)[0]


def _plain_int(levels: Any) -> Any:
    """Takes NumPy's integers too. Anything else is left for the checks to name."""
    return levels if type(levels) is int or not isinstance(levels, Integral) else int(levels)


def _two_gains(name: str, gains: Any) -> Any:
    if not isinstance(gains, tuple | list) or len(gains) != 2:
        raise TypeError(f"{name} must be two gains")
    return gains


# Each op under its own name in `torch.ops.dvdp_kernels`, with tensors for gains.
_NOISE = "*, Tensor? noise=None, Tensor? key=None"


def _q_sample(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    out, noise = q_sample(*arguments, **keywords)
    # An op may not return its own input.
    return out, (noise if keywords.get("noise") is None else noise.clone())


def _upsample(x: Tensor, gain: Tensor | None = None, *arguments: Any, **keywords: Any) -> Tensor:
    return upsample(x, 1.0 if gain is None else gain, *arguments, **keywords)


_SCHEMAS: dict[str, Any] = {
    f"subspace_update(Tensor x, Tensor[] gain, Tensor[]? noise_gain=None, {_NOISE}) -> Tensor": (
        subspace_update
    ),
    "reverse_step(Tensor x, Tensor model_out, Tensor[] x_gain, Tensor[] out_gain, "
    f"Tensor[]? noise_gain=None, {_NOISE}) -> Tensor": reverse_step,
    "q_sample(Tensor x0, int levels, Tensor[] signal_gain, Tensor[] noise_gain, "
    f"{_NOISE}) -> (Tensor, Tensor)": _q_sample,
    "downsample(Tensor x, int levels=1) -> Tensor": downsample,
    f"upsample(Tensor x, Tensor? gain=None, Tensor? noise_std=None, {_NOISE}) -> Tensor": _upsample,
}

for _schema, _function in _SCHEMAS.items():
    _name = LIBRARY.define(_schema)
    for _dispatch_key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        LIBRARY.impl(_name, _function, _dispatch_key)
