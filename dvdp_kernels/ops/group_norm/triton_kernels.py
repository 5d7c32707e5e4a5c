# mypy: ignore-errors
"""The Triton kernels of `group_norm`.

An image is a matrix with one row per pixel. A program owns a tile of whole groups over a span of
one sample's rows. It first MEASUREs sums over them, then APPLYs the groups' totals. When one span
holds all rows, one launch does both, and reads its rows again from the cache. Otherwise a first
launch leaves partial sums for a second. No atomics are used, so results are repeatable.
"""

import triton
import triton.language as tl

STRIDES = ["x_bias_stride", "scale_stride", "shift_stride"]
_FREE = ["rows", "span", "spans", "group_size", "drop_below", *STRIDES]


def _interpreted_range(value, end, step, num_stages=None):
    # The interpreter's own cannot take a run-time bound under numpy 2.4 and later.
    while value < end:
        yield value
        value += step


_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_range = _interpreted_range if _INTERPRETED else tl.range


@triton.jit
def _locate(spans, channels, tile, APPLY: tl.constexpr, CHANNELS: tl.constexpr):
    program = tl.program_id(0)
    if not APPLY:
        # Start with the rows that were written last, and end with those that APPLY reads first.
        program = tl.num_programs(0) - 1 - program
    tiles = channels // tile
    part, lane = program // tiles, tl.arange(0, CHANNELS)
    return (part // spans).to(tl.int64), part % spans, program % tiles * tile, lane, lane < tile


@triton.jit
def _table(pointer, offset, mask, default: tl.constexpr):
    if pointer is None:
        return tl.full(mask.shape, default, tl.float32)
    else:
        return tl.load(pointer + offset, mask, other=default)


@triton.jit
def _at(pointer, row, step, width, channel):
    return pointer + row * width + (step[:, None] * width + channel[None, :])


@triton.jit
def _block(left, step, live):
    """The mask of a block with `left` rows to go, and that of its rows as a factor."""
    inside = (step < left)[:, None]
    return inside & live[None, :], inside.to(tl.float32)


@triton.jit
def _read(pointer, row, step, width, channel, mask):
    return tl.load(_at(pointer, row, step, width, channel), mask, other=0.0).to(tl.float32)


@triton.jit
def _read_sum(x, residual, skip, row, step, own, channels, channel, mask):
    from_x = mask
    if skip is not None:
        from_x = mask & (channel < own)[None, :]
    value = _read(x, row, step, own, channel, from_x)
    if residual is not None:
        value += _read(residual, row, step, own, channel, from_x)
    if skip is not None:
        from_skip = mask & (channel >= own)[None, :]
        value += _read(skip, row, step, channels - own, channel - own, from_skip)
    return value


@triton.jit
def _narrow(value, pointer):
    dtype: tl.constexpr = pointer.dtype.element_ty
    if _INTERPRETED or dtype != tl.bfloat16:
        return value.to(dtype)
    else:
        # A result that is widened again would be converted singly, at a fraction of this rate.
        pairs: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(pairs, "=r,f,f", [value], tl.bfloat16, True, 2)


@triton.jit
def _gather(member, values):
    """One sum for each group, of a row per group or of one row for all."""
    return tl.sum(tl.where(member, values, 0.0), 1)


@triton.jit
def _scatter(member, values):
    """Gives each channel its group's value."""
    return tl.sum(tl.where(member, values[:, None], 0.0), 0)


@triton.jit
def _add_spans(place, spans, groups, used):
    """Adds up the two sums per group that each span has left."""
    span = tl.arange(0, 64)
    ones = tl.zeros((64, used.shape[0]), tl.float32)
    twos = tl.zeros((64, used.shape[0]), tl.float32)
    for done in _range(0, spans, 64):
        places = place[None, :] + (done + span)[:, None] * (3 * groups)
        mask = (done + span < spans)[:, None] & used[None, :]
        ones += tl.load(places, mask, other=0.0)
        twos += tl.load(places + groups, mask, other=0.0)
    return tl.sum(ones, 0), tl.sum(twos, 0)


@triton.jit
def _groups(start, lane, tile, group_size, GROUPS: tl.constexpr):
    """The tile's groups, which of them exist, and a matrix of the channels in each."""
    group = tl.arange(0, GROUPS)
    offset = lane[None, :] - group[:, None] * group_size
    member = (offset >= 0) & (offset < group_size)
    return start // group_size + group, group * group_size < tile, member


@triton.jit
def _drop(value, seed, row, step, channels, channel, drop_below, keep_gain):
    if seed is not None:
        key = tl.load(seed)
        salt = (key & 0xFFFFFFFF) * 0x61C88647 + (key >> 32) * 0x2545F491
        base = (row * channels + salt).to(tl.uint32)
        bits = base + (step[:, None] * channels + channel[None, :]).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD ^ salt.to(tl.uint32)
        bits = (bits ^ (bits >> 15)) * 0x735A2D97
        value = tl.where((bits >> 8).to(tl.int32) >= drop_below, value * keep_gain, 0.0)
    return value


@triton.jit
def _sigmoid(z):
    divisor = 1.0 + tl.exp2(z * -1.4426950408889634)
    if _INTERPRETED:
        return 1.0 / divisor
    else:
        # Right to one unit in the last place, without the range checks of a division.
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1
        )


@triton.jit(do_not_specialize=_FREE)
def forward_kernel(
    x, residual, skip, x_bias, weight, bias, scale, shift, seed, y, total, statistics, partials,
    own, channels, tile, rows, span, spans, group_size, x_bias_stride, scale_stride, shift_stride,
    drop_below, keep_gain, eps,
    SILU: tl.constexpr, MEASURE: tl.constexpr, APPLY: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    sample, part, start, lane, live = _locate(spans, channels, tile, APPLY, CHANNELS)
    channel, step = start + lane, tl.arange(0, ROWS)
    begin = sample * rows + part * span
    length = tl.minimum(span, rows - part * span)
    added = _table(x_bias, sample * x_bias_stride + channel, live & (channel < own), 0.0)
    group, used, member = _groups(start, lane, tile, group_size, GROUPS)
    groups = channels // group_size

    if MEASURE:
        # Sums are taken about one pixel's values, so that a large mean cannot cancel the variance.
        pixel, single = sample * rows + rows // 3, tl.arange(0, 1)
        pivot = _read_sum(x, residual, skip, pixel, single, own, channels, channel, live[None, :])
        if total is not None:
            pivot += added[None, :]
        firsts = tl.zeros((ROWS, CHANNELS), tl.float32)
        seconds = tl.zeros((ROWS, CHANNELS), tl.float32)
        for done in _range(0, length, ROWS, num_stages=3):
            row = begin + done
            mask, inside = _block(length - done, step, live)
            value = _read_sum(x, residual, skip, row, step, own, channels, channel, mask)
            if total is not None:
                stored = _narrow(value + added[None, :] * inside, total)
                tl.store(_at(total, row, step, channels, channel), stored, mask)
                value = stored.to(tl.float32)
            value -= pivot * inside
            firsts += value
            seconds += value * value
        first, second = tl.sum(firsts, 0)[None, :], tl.sum(seconds, 0)[None, :]
        if total is None:
            pivot += added[None, :]
        origin = _gather(member, pivot) / group_size
        gap = pivot - origin[:, None]
        moved = first + length.to(tl.float32) * gap
        one, two = _gather(member, moved), _gather(member, second + gap * (first + moved))
        if not APPLY:
            place = partials + (sample * spans + part) * 3 * groups + group
            tl.store(place, one, used)
            tl.store(place + groups, two, used)
            tl.store(place + 2 * groups, origin, used)
    else:
        place = partials + sample * spans * 3 * groups + group
        origin = tl.load(place + 2 * groups, used, other=0.0)
        one, two = _add_spans(place, spans, groups, used)

    if APPLY:
        count = rows.to(tl.float32) * group_size
        offset = one / count
        variance = two / count - offset * offset
        mean = _scatter(member, origin + offset)
        inverse_std = _scatter(member, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps))
        place = statistics + sample * 2 * channels + channel
        tl.store(place, mean, live & (part == 0))
        tl.store(place + channels, inverse_std, live & (part == 0))
        factor = 1.0 + _table(scale, sample * scale_stride + channel, live, 0.0)
        gain = _table(weight, channel, live, 1.0) * factor * inverse_std
        lift = _table(bias, channel, live, 0.0) * factor
        lift += _table(shift, sample * shift_stride + channel, live, 0.0)
        source = x
        if total is None:
            mean -= added
        else:
            source = total
            tl.debug_barrier()
        lift -= mean * gain
        for done in _range(0, length, ROWS, num_stages=3):
            row = begin + done
            mask, inside = _block(length - done, step, live)
            z = _read(source, row, step, channels, channel, mask) * gain[None, :] + lift[None, :]
            if SILU:
                z *= _sigmoid(z)
            z = _drop(z, seed, row, step, channels, channel, drop_below, keep_gain)
            tl.store(_at(y, row, step, channels, channel), z, mask)


@triton.jit(do_not_specialize=["rows"])
def add_up_kernel(
    x, residual, x_bias, total, rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr
):
    tiles = tl.cdiv(channels, CHANNELS)
    row, step = (tl.program_id(0) // tiles).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    channel = tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS)
    mask, _ = _block(rows - row, step, channel < channels)
    value = _read_sum(x, residual, None, row, step, channels, channels, channel, mask)
    value += _table(x_bias, channel, channel < channels, 0.0)[None, :]
    tl.store(_at(total, row, step, channels, channel), value, mask)


@triton.jit
def _retrace(
    x, skip, y_grad, seed, centre, slope, lift, row, step, own, channels, channel, mask,
    drop_below, keep_gain, SILU: tl.constexpr,
):  # fmt: skip
    """The centred values, the gradient before the activation, and the result."""
    centred = _read_sum(x, None, skip, row, step, own, channels, channel, mask) - centre[None, :]
    grad = _read(y_grad, row, step, channels, channel, mask)
    z = centred * slope[None, :] + lift[None, :]
    if SILU:
        gate = _sigmoid(z)
        z *= gate
        grad *= gate + z * (1.0 - gate)
    grad = _drop(grad, seed, row, step, channels, channel, drop_below, keep_gain)
    return centred, grad, _drop(z, seed, row, step, channels, channel, drop_below, keep_gain)


@triton.jit(do_not_specialize=[*_FREE, "plane"])
def backward_kernel(
    x, skip, x_bias, weight, bias, scale, shift, seed, statistics,
    y_grad, sum_grad, x_grad, skip_grad, y, sums, partials, plane,
    own, channels, tile, rows, span, spans, group_size, x_bias_stride, scale_stride, shift_stride,
    drop_below, keep_gain,
    SILU: tl.constexpr, MEASURE: tl.constexpr, APPLY: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    sample, part, start, lane, live = _locate(spans, channels, tile, APPLY, CHANNELS)
    channel, step = start + lane, tl.arange(0, ROWS)
    begin = sample * rows + part * span
    length = tl.minimum(span, rows - part * span)
    place = statistics + sample * 2 * channels + channel
    added = _table(x_bias, sample * x_bias_stride + channel, live, 0.0)
    centre = tl.load(place, live, other=0.0) - added
    width = channels if skip is None else own  # of x
    inverse_std = tl.load(place + channels, live, other=0.0)
    factor = 1.0 + _table(scale, sample * scale_stride + channel, live, 0.0)
    weights, biases = _table(weight, channel, live, 1.0), _table(bias, channel, live, 0.0)
    gain = weights * factor
    slope = gain * inverse_std
    lift = biases * factor + _table(shift, sample * shift_stride + channel, live, 0.0)
    sums += (sample * spans + part) * channels + channel
    plane = plane.to(tl.int64)
    group, used, member = _groups(start, lane, tile, group_size, GROUPS)
    groups = channels // group_size

    if MEASURE:
        plains = tl.zeros((ROWS, CHANNELS), tl.float32)
        alongs = tl.zeros((ROWS, CHANNELS), tl.float32)
        for done in _range(0, length, ROWS, num_stages=3):
            row = begin + done
            mask, inside = _block(length - done, step, live)
            centred, grad, _ = _retrace(
                x, skip, y_grad, seed, centre, slope, lift, row, step, width, channels, channel,
                mask, drop_below, keep_gain, SILU,
            )  # fmt: skip
            plains += grad
            alongs += grad * centred
        plain, along = tl.sum(plains, 0), tl.sum(alongs, 0) * inverse_std
        tl.store(sums + plane, factor * along, live)
        tl.store(sums + 2 * plane, factor * plain, live)
        tl.store(sums + 3 * plane, weights * along + biases * plain, live)
        tl.store(sums + 4 * plane, plain, live)
        one, two = (
            _gather(member, (plain * gain)[None, :]),
            _gather(member, (along * gain)[None, :]),
        )
        if not APPLY:
            place = partials + (sample * spans + part) * 3 * groups + group
            tl.store(place, one, used)
            tl.store(place + groups, two, used)
    else:
        one, two = _add_spans(partials + sample * spans * 3 * groups + group, spans, groups, used)

    if APPLY:
        share = inverse_std / (rows.to(tl.float32) * group_size)
        plain, along = _scatter(member, one) * share, _scatter(member, two) * share * inverse_std
        throughs = tl.zeros((ROWS, CHANNELS), tl.float32)
        for done in _range(0, length, ROWS, num_stages=3):
            row = begin + done
            mask, inside = _block(length - done, step, live)
            centred, grad, result = _retrace(
                x, skip, y_grad, seed, centre, slope, lift, row, step, width, channels, channel,
                mask, drop_below, keep_gain, SILU,
            )  # fmt: skip
            grad = grad * slope[None, :] - plain[None, :] - centred * along[None, :]
            if sum_grad is not None:
                grad += _read(sum_grad, row, step, channels, channel, mask)
            throughs += grad * inside
            if y is not None:
                tl.store(_at(y, row, step, channels, channel), result, mask)
            if skip_grad is not None:
                to_skip = mask & (channel >= own)[None, :]
                tl.store(_at(skip_grad, row, step, channels - own, channel - own), grad, to_skip)
                mask &= (channel < own)[None, :]
            tl.store(_at(x_grad, row, step, own, channel), grad, mask)
        tl.store(sums, tl.sum(throughs, 0), live)
