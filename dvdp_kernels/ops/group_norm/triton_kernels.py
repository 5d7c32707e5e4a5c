# mypy: ignore-errors
"""The Triton kernels of `group_norm`.

An image is a matrix with one row per pixel, stored by rows or, if PLANAR, by columns. A program
owns a tile of whole groups over a span of one sample's rows. It first MEASUREs sums over them, then
APPLYs the groups' totals. When one span holds all rows, one launch does both, and reads its rows
again from the cache. Otherwise a first launch leaves partial sums for a second. No atomics are
used, so results are repeatable.

An absent operand is a null pointer, and phases and options are run-time values, so that all calls
with one shape of block share one compilation. Every thread takes the same branches.
"""

import triton
import triton.language as tl

MEASURE, APPLY = tl.constexpr(1), tl.constexpr(2)
_FREE = [
    *("x_bias", "weight", "bias", "scale", "shift", "seed", "statistics", "phases"),
    *("row_vectors", "span_vectors", "spans", "group_size", "silu", "drop_below"),
    *("x_bias_stride", "scale_stride", "shift_stride"),
]


def _interpreted_range(value, end, step, num_stages=None):
    # The interpreter's own cannot take a run-time bound under numpy 2.4 and later.
    while value < end:
        yield value
        value += step


_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_range = _interpreted_range if _INTERPRETED else tl.range


@triton.jit
def _given(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def _locate(spans, channels, tile, phases, CHANNELS: tl.constexpr):
    program = tl.program_id(0)
    # Start with the rows that were written last, and end with those that APPLY reads first.
    program = tl.where(phases == MEASURE, tl.num_programs(0) - 1 - program, program)
    tiles = channels // tile
    part, lane = program // tiles, tl.arange(0, CHANNELS)
    return (part // spans).to(tl.int64), part % spans, program % tiles * tile, lane, lane < tile


@triton.jit
def _table(pointer, offset, mask, default: tl.constexpr):
    return tl.load(pointer + offset, mask & _given(pointer), other=default).to(tl.float32)


@triton.jit
def _at(pointer, block, width, channel, PLANAR: tl.constexpr):
    """A block is a sample, its number of rows, the first row taken, and the steps from that."""
    sample, rows, row, step = block
    if PLANAR:
        return pointer + row + ((sample * width + channel) * rows + step)
    else:
        return pointer + (sample * rows + row) * width + (step * width + channel)


@triton.jit
def _masks(left, step, live):
    """The mask of a block with `left` rows to go, and that of its rows as a factor."""
    inside = step < left
    return inside & live[None, :], inside.to(tl.float32)


@triton.jit
def _read(pointer, block, width, channel, mask, PLANAR: tl.constexpr):
    return tl.load(_at(pointer, block, width, channel, PLANAR), mask, other=0.0).to(tl.float32)


@triton.jit
def _read_sum(x, residual, skip, block, own, channels, channel, mask, PLANAR: tl.constexpr):
    from_x = mask
    if skip is not None:
        from_x = mask & (channel < own)
    value = _read(x, block, own, channel, from_x, PLANAR)
    if residual is not None:
        value += _read(residual, block, own, channel, from_x & _given(residual), PLANAR)
    if skip is not None:
        from_skip = mask & (channel >= own)
        value += _read(skip, block, channels - own, channel - own, from_skip, PLANAR)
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
def _salt(seed):
    key = tl.load(seed, _given(seed), other=0)
    return ((key & 0xFFFFFFFF) * 0x61C88647 + (key >> 32) * 0x2545F491).to(tl.uint32)


@triton.jit
def _kept(salt, block, channels, channel, drop_below):
    """Dropout's mask. Positions are counted with the channels innermost, whatever the layout."""
    sample, rows, row, step = block
    base = ((sample * rows + row) * channels + salt).to(tl.uint32)
    bits = base + (step * channels + channel).to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD ^ salt
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return (bits >> 8).to(tl.int32) >= drop_below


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
    x, residual, skip, y, total, x_bias, weight, bias, scale, shift, seed, statistics, partials,
    phases, own, channels, tile, row_vectors, span_vectors, spans, group_size,
    x_bias_stride, scale_stride, shift_stride, silu, drop_below, keep_gain, eps,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Rows are given in VECTORs, so that the compiler knows how planes are aligned."""
    rows, span = row_vectors * VECTOR, span_vectors * VECTOR
    sample, part, start, lane, live = _locate(spans, channels, tile, phases, CHANNELS)
    channel, step, begin = start + lane, tl.arange(0, ROWS)[:, None], part * span
    column = channel[None, :]
    length = tl.minimum(span, rows - begin)
    added = _table(x_bias, sample * x_bias_stride + channel, live & (channel < own), 0.0)
    group, used, member = _groups(start, lane, tile, group_size, GROUPS)
    groups, sums_up = channels // group_size, _given(total)

    if phases != APPLY:
        # Sums are taken about one pixel's values, so that a large mean cannot cancel the variance.
        pixel = (sample, rows, rows // 3, 0)
        pivot = _read_sum(x, residual, skip, pixel, own, channels, channel, live, PLANAR)[None, :]
        if sums_up:
            pivot += added[None, :]
            firsts = tl.zeros((ROWS, CHANNELS), tl.float32)
            seconds = tl.zeros((ROWS, CHANNELS), tl.float32)
            for done in _range(0, length, ROWS, num_stages=3):
                block = (sample, rows, begin + done, step)
                mask, inside = _masks(length - done, step, live)
                value = _read_sum(x, residual, skip, block, own, channels, column, mask, PLANAR)
                stored = _narrow(value + added[None, :] * inside, total)
                tl.store(_at(total, block, channels, column, PLANAR), stored, mask)
                value = stored.to(tl.float32) - pivot * inside
                firsts += value
                seconds += value * value
            first, second = tl.sum(firsts, 0)[None, :], tl.sum(seconds, 0)[None, :]
        else:
            firsts = tl.zeros((ROWS, CHANNELS), tl.float32)
            seconds = tl.zeros((ROWS, CHANNELS), tl.float32)
            for done in _range(0, length, ROWS, num_stages=3):
                block = (sample, rows, begin + done, step)
                mask, inside = _masks(length - done, step, live)
                value = _read(x, block, channels, column, mask, PLANAR) - pivot * inside
                firsts += value
                seconds += value * value
            first, second = tl.sum(firsts, 0)[None, :], tl.sum(seconds, 0)[None, :]
            pivot += added[None, :]
        origin = _gather(member, pivot) / group_size
        gap = pivot - origin[:, None]
        moved = first + length.to(tl.float32) * gap
        one, two = _gather(member, moved), _gather(member, second + gap * (first + moved))
        if phases == MEASURE:
            own_place = partials + (sample * spans + part) * 3 * groups + group
            tl.store(own_place, one, used)
            tl.store(own_place + groups, two, used)
            tl.store(own_place + 2 * groups, origin, used)
    else:
        first_place = partials + sample * spans * 3 * groups + group
        origin = tl.load(first_place + 2 * groups, used, other=0.0)
        one, two = _add_spans(first_place, spans, groups, used)

    if phases != MEASURE:
        count = rows.to(tl.float32) * group_size
        offset = one / count
        variance = two / count - offset * offset
        mean = _scatter(member, origin + offset)
        inverse_std = _scatter(member, tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps))
        place = statistics + sample * 2 * channels + channel
        reports = live & (part == 0) & _given(statistics)
        tl.store(place, mean, reports)
        tl.store(place + channels, inverse_std, reports)
        factor = 1.0 + _table(scale, sample * scale_stride + channel, live, 0.0)
        gain = _table(weight, channel, live, 1.0) * factor * inverse_std
        lift = _table(bias, channel, live, 0.0) * factor
        lift += _table(shift, sample * shift_stride + channel, live, 0.0)
        lift -= (mean - tl.where(sums_up, 0.0, added)) * gain
        source, salt = x, _salt(seed)
        if sums_up:
            source = total
            tl.debug_barrier()
        for done in _range(0, length, ROWS, num_stages=3):
            block = (sample, rows, begin + done, step)
            mask, inside = _masks(length - done, step, live)
            z = _read(source, block, channels, column, mask, PLANAR)
            z = z * gain[None, :] + lift[None, :]
            if silu != 0:
                z *= _sigmoid(z)
            if _given(seed):
                z = tl.where(_kept(salt, block, channels, column, drop_below), z * keep_gain, 0.0)
            tl.store(_at(y, block, channels, column, PLANAR), z, mask)


@triton.jit(do_not_specialize=["rows", "x_bias"])
def add_up_kernel(
    x, residual, x_bias, total, rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr
):
    tiles = tl.cdiv(channels, CHANNELS)
    row, step = (tl.program_id(0) // tiles).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(0) % tiles * CHANNELS + tl.arange(0, CHANNELS)
    block, column = (0, rows, row, step), channel[None, :]
    mask, _ = _masks(rows - row, step, channel < channels)
    value = _read_sum(x, residual, None, block, channels, channels, column, mask, False)
    value += _table(x_bias, channel, channel < channels, 0.0)[None, :]
    tl.store(_at(total, block, channels, column, False), value, mask)


@triton.jit
def _retrace(
    x, skip, y_grad, terms, options, block, own, channels, channel, mask, PLANAR: tl.constexpr
):
    """The centred values, the gradient before the activation, and the result."""
    centre, slope, lift = terms
    silu, drops, salt, drop_below, keep_gain = options
    centred = _read_sum(x, None, skip, block, own, channels, channel, mask, PLANAR) - centre
    grad = _read(y_grad, block, channels, channel, mask, PLANAR)
    z = centred * slope + lift
    if silu != 0:
        gate = _sigmoid(z)
        z *= gate
        grad *= gate + z * (1.0 - gate)
    if drops:
        kept = _kept(salt, block, channels, channel, drop_below)
        grad, z = tl.where(kept, grad * keep_gain, 0.0), tl.where(kept, z * keep_gain, 0.0)
    return centred, grad, z


@triton.jit(do_not_specialize=_FREE)
def backward_kernel(
    x, skip, y_grad, sum_grad, x_grad, skip_grad, y, x_bias, weight, bias, scale, shift, seed,
    statistics, sums, partials, phases, own, channels, tile, row_vectors, span_vectors, spans,
    group_size, x_bias_stride, scale_stride, shift_stride, silu, drop_below, keep_gain, eps,
    PLANAR: tl.constexpr, VECTOR: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """Few calls have a skip here, so an absent one is None, and costs nothing."""
    rows, span = row_vectors * VECTOR, span_vectors * VECTOR
    sample, part, start, lane, live = _locate(spans, channels, tile, phases, CHANNELS)
    channel, step, begin = start + lane, tl.arange(0, ROWS)[:, None], part * span
    column = channel[None, :]
    length = tl.minimum(span, rows - begin)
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
    terms = (centre[None, :], slope[None, :], lift[None, :])
    options = (silu, _given(seed), _salt(seed), drop_below, keep_gain)
    sums += (sample * spans + part) * channels + channel
    plane = tl.num_programs(0).to(tl.int64) * tile
    group, used, member = _groups(start, lane, tile, group_size, GROUPS)
    groups = channels // group_size

    if phases != APPLY:
        plains = tl.zeros((ROWS, CHANNELS), tl.float32)
        alongs = tl.zeros((ROWS, CHANNELS), tl.float32)
        for done in _range(0, length, ROWS, num_stages=3):
            block = (sample, rows, begin + done, step)
            mask, inside = _masks(length - done, step, live)
            centred, grad, _ = _retrace(
                x, skip, y_grad, terms, options, block, width, channels, column, mask, PLANAR
            )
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
        if phases == MEASURE:
            own_place = partials + (sample * spans + part) * 3 * groups + group
            tl.store(own_place, one, used)
            tl.store(own_place + groups, two, used)
    else:
        one, two = _add_spans(partials + sample * spans * 3 * groups + group, spans, groups, used)

    if phases != MEASURE:
        share = inverse_std / (rows.to(tl.float32) * group_size)
        plain, along = _scatter(member, one) * share, _scatter(member, two) * share * inverse_std
        throughs = tl.zeros((ROWS, CHANNELS), tl.float32)
        for done in _range(0, length, ROWS, num_stages=3):
            block = (sample, rows, begin + done, step)
            mask, inside = _masks(length - done, step, live)
            centred, grad, result = _retrace(
                x, skip, y_grad, terms, options, block, width, channels, column, mask, PLANAR
            )
            grad = grad * slope[None, :] - plain[None, :] - centred * along[None, :]
            grad += _read(sum_grad, block, channels, column, mask & _given(sum_grad), PLANAR)
            throughs += grad * inside
            if _given(y):
                tl.store(_at(y, block, channels, column, PLANAR), result, mask)
            tl.store(_at(x_grad, block, own, column, PLANAR), grad, mask & (column < own))
            if start + tile > own:
                to_skip = _at(skip_grad, block, channels - own, column - own, PLANAR)
                tl.store(to_skip, grad, mask & (column >= own))
        tl.store(sums, tl.sum(throughs, 0), live)
