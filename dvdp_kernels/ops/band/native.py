"""What the two C++ back ends share: describing a call to their extension."""

from collections.abc import Callable
from typing import Any

from ...runtime.dtypes import FLOAT_DTYPES
from .layout import describe_call
from .operands import KEY, Form, Gains, Results, Runner, Tensors


def make_runner(
    extension: Any,
    target: int,
    context: Callable[[], int],
    form: Form,
    tensors: Tensors,
    gains: Gains,
) -> Runner:
    """`target` and `context()` are the instruction set and threads, or the device and stream."""
    call, key = describe_call(form, tensors, gains), tensors[KEY]
    if key is None:
        key_kind = "none"
    elif key.dim() == 2:
        key_kind = "per sample"
    else:
        key_kind = "host" if key.is_cpu else "shared"
    images = [image and (FLOAT_DTYPES.index(image.dtype), *image.strides) for image in call.images]
    geometry = (call.resampling, call.levels, call.x_scale, call.blocks)
    launch = extension.Plan(*geometry, images, call.gain_strides, key_kind).launch
    first, second, *more = call.allocators

    def run(tensors: Tensors, gains: Gains) -> Results:
        results = (first and first(), second and second())
        if more:
            results += tuple([allocate and allocate() for allocate in more])  # type: ignore[assignment]
        launch(tensors, gains, results, target, context())
        return results

    return run
