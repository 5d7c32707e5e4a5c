"""The primitive in Triton. A program takes `TILE` blocks in the result's memory order.

All sizes but the batch's, and all strides, are compile-time constants. That makes the index
arithmetic cheap, and lets the compiler prove which accesses can be 128 bits wide.
"""

# mypy: disable-error-code="no-untyped-def, assignment"
# Triton reads annotations as its own types, so only constants carry one.
import triton
import triton.language as tl
from triton.language.extra import libdevice

from . import operands as primitive
from .layout import Resampling

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
SPREAD, HALVE = tl.constexpr(int(Resampling.SPREAD)), tl.constexpr(int(Resampling.HALVE))
X, Y = tl.constexpr(primitive.X), tl.constexpr(primitive.Y)
HISTORY, NOISE = tl.constexpr(primitive.HISTORY), tl.constexpr(primitive.NOISE)
SECOND_X, SECOND_OTHER = tl.constexpr(primitive.SECOND_X), tl.constexpr(primitive.SECOND_OTHER)
BOUNDS, OUT = tl.constexpr(primitive.BOUNDS), tl.constexpr(primitive.KEY)


@triton.jit
def _locate(first, samples, GRID: tl.constexpr, STRIDES: tl.constexpr, TILE: tl.constexpr,
            SIDE: tl.constexpr, RUN: tl.constexpr):  # fmt: skip
    """Offsets and mask in the top row of blocks that are SIDE pixels wide.

    With RUN = SIDE there is one for each element of the row; with RUN = 1, for each block's first.
    """
    ROW_LENGTH: tl.constexpr = GRID[2] * RUN * GRID[3]
    index = first * RUN + tl.arange(0, TILE * RUN)
    within, line = index % ROW_LENGTH, index // ROW_LENGTH
    if RUN == SIDE and STRIDES[3] == GRID[3] * STRIDES[4]:
        offset = within * STRIDES[4]
    else:
        offset = within // GRID[3] * (SIDE // RUN * STRIDES[3]) + within % GRID[3] * STRIDES[4]
    offset += line % GRID[1] * (SIDE * STRIDES[2]) + line // GRID[1] % GRID[0] * STRIDES[1]
    offset += line // (GRID[0] * GRID[1]) * STRIDES[0]
    return offset, line < samples * (GRID[0] * GRID[1])


@triton.jit
def _load_block(image, first, samples, GRID: tl.constexpr, STRIDES: tl.constexpr,
                TILE: tl.constexpr, POOL: tl.constexpr, WHOLE_ROWS: tl.constexpr,
                REAL: tl.constexpr):  # fmt: skip
    """The four corners of the tile's blocks, each the sum of a square of side POOL."""
    RUN: tl.constexpr = 2 * POOL if WHOLE_ROWS else 1
    CHANNELS: tl.constexpr = GRID[3]
    offset, mask = _locate(first, samples, GRID, STRIDES, TILE, 2 * POOL, RUN)
    block = ()
    for half in tl.static_range(2):
        start = image + offset + half * POOL * STRIDES[2]
        if WHOLE_ROWS:
            rows = tl.load(start, mask).to(REAL)
            for row in tl.static_range(1, POOL):
                rows += tl.load(start + row * STRIDES[2], mask).to(REAL)
            pixels = tl.sum(rows.reshape(TILE // CHANNELS, 2, POOL, CHANNELS), 2)
            left, right = tl.split(pixels.permute(0, 2, 1).reshape(TILE, 2))
        else:
            left, right = tl.zeros((TILE,), REAL), tl.zeros((TILE,), REAL)
            for _ in range(POOL):
                pixel = start
                for _ in range(POOL):
                    left += tl.load(pixel, mask).to(REAL)
                    right += tl.load(pixel + POOL * STRIDES[3], mask).to(REAL)
                    pixel += STRIDES[3]
                start += STRIDES[2]
        block += (left, right)
    return block


@triton.jit
def _store_block(image, block, first, samples, GRID: tl.constexpr, STRIDES: tl.constexpr,
                 TILE: tl.constexpr, POOL: tl.constexpr, WHOLE_ROWS: tl.constexpr):  # fmt: skip
    """Each corner fills a square of side POOL."""
    RUN: tl.constexpr = 2 * POOL if WHOLE_ROWS else 1
    CHANNELS: tl.constexpr = GRID[3]
    offset, mask = _locate(first, samples, GRID, STRIDES, TILE, 2 * POOL, RUN)
    for half in tl.static_range(2):
        start = image + offset + half * POOL * STRIDES[2]
        left, right = block[2 * half], block[2 * half + 1]
        if WHOLE_ROWS:
            pixels = tl.join(left, right).reshape(TILE // CHANNELS, CHANNELS, 2).permute(0, 2, 1)
            if POOL > 1:
                pixels = pixels[:, :, None, :].broadcast_to(TILE // CHANNELS, 2, POOL, CHANNELS)
            for row in tl.static_range(POOL):
                tl.store(start + row * STRIDES[2], pixels.reshape(RUN * TILE), mask)
        else:
            for _ in range(POOL):
                pixel = start
                for _ in range(POOL):
                    tl.store(pixel, left, mask)
                    tl.store(pixel + POOL * STRIDES[3], right, mask)
                    pixel += STRIDES[3]
                start += STRIDES[2]


@triton.jit
def _box_muller(radius_bits, angle_bits):
    uniform = ((radius_bits >> 1) | 1).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-31
    angle = angle_bits.to(tl.int32, bitcast=True).to(tl.float32) * (3.141592653589793 * 2.0**-31)
    radius = tl.sqrt(-2.0 * tl.log(uniform))
    if INTERPRETED:
        cosine, sine = tl.cos(angle), tl.sin(angle)
    else:
        cosine, sine = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    return radius * cosine, radius * sine


@triton.jit
def _draw(key, index, sample, GRID: tl.constexpr, KEY_STRIDE: tl.constexpr, REAL: tl.constexpr):
    PIXELS: tl.constexpr = GRID[0] * GRID[1] * GRID[2]
    counter = (index % GRID[3] * PIXELS + index // GRID[3] % PIXELS).to(tl.uint32)
    zero = tl.zeros_like(counter)
    if KEY_STRIDE == 0:
        seed, stream = tl.load(key), tl.load(key + 1)
        sample_index = ((stream >> 32) + sample).to(tl.uint32)
    else:
        words = key + sample.to(tl.int64) * KEY_STRIDE
        seed, stream = tl.load(words), tl.load(words + 1)
        sample_index = (stream >> 32).to(tl.uint32)
    bits = tl.philox(seed, counter, zero, zero + stream.to(tl.uint32), sample_index)
    z0, z1 = _box_muller(bits[0], bits[1])
    z2, z3 = _box_muller(bits[2], bits[3])
    return z0.to(REAL), z1.to(REAL), z2.to(REAL), z3.to(REAL)


@triton.jit
def _scalar(gains, AT: tl.constexpr, sample, GAIN_STRIDES: tl.constexpr):
    """A stride of -1 marks a number."""
    if GAIN_STRIDES[AT] < 0:
        value = tl.cast(gains[AT], tl.float32)
    elif GAIN_STRIDES[AT] == 0:
        value = tl.load(gains[AT])
    else:
        value = tl.load(gains[AT] + sample.to(tl.int64) * GAIN_STRIDES[AT])
    return value


@triton.jit
def _scaled(x, gains, SLOT: tl.constexpr, sample, GAIN_STRIDES: tl.constexpr):
    detail = _scalar(gains, 2 * SLOT, sample, GAIN_STRIDES)
    coarse = _scalar(gains, 2 * SLOT + 1, sample, GAIN_STRIDES)
    shared = ((x[0] + x[1]) + (x[2] + x[3])) * ((coarse - detail) * 0.25)
    return _add(_times(x, detail), (shared, shared, shared, shared))


@triton.jit
def _times(x, factor):
    return x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor


@triton.jit
def _add(x, y):
    return x[0] + y[0], x[1] + y[1], x[2] + y[2], x[3] + y[3]


@triton.jit
def _clamped(x, low, high):
    """NaN stays NaN, as in torch.clamp."""
    result = ()
    for corner in tl.static_range(4):
        value = tl.where(x[corner] < low, low, x[corner])
        result += (tl.where(value > high, high, value),)
    return result


@triton.jit
def _take_tile(samples, GRID: tl.constexpr, TILE: tl.constexpr, SAMPLE_TILES: tl.constexpr,
               INDEX: tl.constexpr):  # fmt: skip
    """This program's first block, its blocks' sample, and the sample before which they end."""
    SAMPLE_BLOCKS: tl.constexpr = GRID[0] * GRID[1] * GRID[2] * GRID[3]
    program = tl.program_id(0).to(INDEX)
    if SAMPLE_TILES:
        # Within one sample the gains are scalars, which need no exchange between threads.
        sample = program // SAMPLE_TILES
        first, samples = sample * SAMPLE_BLOCKS + program % SAMPLE_TILES * TILE, sample + 1
    else:
        first = program * TILE
        sample = tl.minimum((first + tl.arange(0, TILE)) // SAMPLE_BLOCKS, samples - 1)
    return first, sample, samples


@triton.jit(do_not_specialize=["samples"])
def band_sum(x, y, history, noise, key, out, second, gains, samples,
             RESAMPLING: tl.constexpr, POOL: tl.constexpr, X_SCALE: tl.constexpr,
             GRID: tl.constexpr, STRIDES: tl.constexpr, GAIN_STRIDES: tl.constexpr,
             KEY_STRIDE: tl.constexpr, TILE: tl.constexpr, SAMPLE_TILES: tl.constexpr,
             WHOLE_ROWS: tl.constexpr, INDEX: tl.constexpr, REAL: tl.constexpr):  # fmt: skip
    """GRID counts planes, rows, columns and channels of blocks; STRIDES has a tuple per image.

    SAMPLE_TILES is the number of tiles in a sample, or 0 where small samples share tiles.
    """
    first, sample, samples = _take_tile(samples, GRID, TILE, SAMPLE_TILES, INDEX)
    index = first + tl.arange(0, TILE)
    if RESAMPLING == SPREAD:
        offset, mask = _locate(first, samples, GRID, STRIDES[X], TILE, 1, 1)
        gain = _scalar(gains, 1, sample, GAIN_STRIDES) * X_SCALE
        value = tl.load(x + offset, mask).to(REAL) * gain
        total = (value, value, value, value)
    else:
        source = _load_block(x, first, samples, GRID, STRIDES[X], TILE, POOL, WHOLE_ROWS, REAL)
        source = _times(source, X_SCALE)
        total = _scaled(source, gains, X, sample, GAIN_STRIDES)

    if RESAMPLING == HALVE:
        offset, mask = _locate(first, samples, GRID, STRIDES[OUT], TILE, 1, 1)
        value = (source[0] + source[1]) + (source[2] + source[3])
        tl.store(out + offset, value * _scalar(gains, 1, sample, GAIN_STRIDES), mask)
    else:
        if key is not None:
            other = _draw(key, index, sample, GRID, KEY_STRIDE, REAL)
        elif noise is not None:
            other = _load_block(
                noise, first, samples, GRID, STRIDES[NOISE], TILE, 1, WHOLE_ROWS, REAL
            )
        if gains[2 * NOISE] is not None:
            total = _add(total, _scaled(other, gains, NOISE, sample, GAIN_STRIDES))
        if y is not None:
            other = _load_block(y, first, samples, GRID, STRIDES[Y], TILE, 1, WHOLE_ROWS, REAL)
        if gains[2 * SECOND_OTHER] is not None:
            other = _scaled(other, gains, SECOND_OTHER, sample, GAIN_STRIDES)
            other = _add(other, _scaled(source, gains, SECOND_X, sample, GAIN_STRIDES))
        elif gains[2 * SECOND_X] is not None:
            other = _scaled(source, gains, SECOND_X, sample, GAIN_STRIDES)
        if gains[2 * BOUNDS] is not None:
            low = _scalar(gains, 2 * BOUNDS, sample, GAIN_STRIDES)
            other = _clamped(other, low, _scalar(gains, 2 * BOUNDS + 1, sample, GAIN_STRIDES))
        if y is not None:
            total = _add(total, _scaled(other, gains, Y, sample, GAIN_STRIDES))
        if history is not None:
            past = _load_block(
                history, first, samples, GRID, STRIDES[HISTORY], TILE, 1, WHOLE_ROWS, REAL
            )
            total = _add(total, _scaled(past, gains, HISTORY, sample, GAIN_STRIDES))
        _store_block(out, total, first, samples, GRID, STRIDES[OUT], TILE, 1, WHOLE_ROWS)
        if second is not None:
            _store_block(second, other, first, samples, GRID, STRIDES[OUT], TILE, 1, WHOLE_ROWS)


@triton.jit(do_not_specialize=["samples"])
def band_adjoint(out_grad, second_grad, x, y, key, x_grad, y_grad, history_grad, noise_grad, gains,
                 samples, RESAMPLING: tl.constexpr, POOL: tl.constexpr, X_SCALE: tl.constexpr,
                 GRID: tl.constexpr, STRIDES: tl.constexpr, GAIN_STRIDES: tl.constexpr,
                 KEY_STRIDE: tl.constexpr, TILE: tl.constexpr, SAMPLE_TILES: tl.constexpr,
                 WHOLE_ROWS: tl.constexpr, INDEX: tl.constexpr, REAL: tl.constexpr):  # fmt: skip
    """Takes the constants of `band_sum`. STRIDES follows the order of the images here."""
    first, sample, samples = _take_tile(samples, GRID, TILE, SAMPLE_TILES, INDEX)
    grad = _load_block(out_grad, first, samples, GRID, STRIDES[0], TILE, 1, WHOLE_ROWS, REAL)
    zero = tl.zeros_like(grad[0])
    second = (zero, zero, zero, zero)
    if second_grad is not None:
        second = _load_block(
            second_grad, first, samples, GRID, STRIDES[1], TILE, 1, WHOLE_ROWS, REAL
        )
    if gains[2 * Y] is not None:
        second = _add(second, _scaled(grad, gains, Y, sample, GAIN_STRIDES))
    if gains[2 * BOUNDS] is not None:
        source = _load_block(x, first, samples, GRID, STRIDES[2], TILE, 1, WHOLE_ROWS, REAL)
        other = _load_block(y, first, samples, GRID, STRIDES[3], TILE, 1, WHOLE_ROWS, REAL)
        other = _scaled(other, gains, SECOND_OTHER, sample, GAIN_STRIDES)
        estimate = _add(other, _scaled(source, gains, SECOND_X, sample, GAIN_STRIDES))
        low = _scalar(gains, 2 * BOUNDS, sample, GAIN_STRIDES)
        high = _scalar(gains, 2 * BOUNDS + 1, sample, GAIN_STRIDES)
        passed = ()
        for corner in tl.static_range(4):
            inside = (estimate[corner] >= low) & (estimate[corner] <= high)
            passed += (tl.where(inside, second[corner], 0.0),)
        second = passed

    if x_grad is not None:
        total = _scaled(grad, gains, X, sample, GAIN_STRIDES)
        if gains[2 * SECOND_X] is not None:
            total = _add(total, _scaled(second, gains, SECOND_X, sample, GAIN_STRIDES))
        total = _times(total, X_SCALE)
        _store_block(x_grad, total, first, samples, GRID, STRIDES[4], TILE, POOL, WHOLE_ROWS)
    if y_grad is not None:
        total = _scaled(second, gains, SECOND_OTHER, sample, GAIN_STRIDES)
        _store_block(y_grad, total, first, samples, GRID, STRIDES[5], TILE, 1, WHOLE_ROWS)
    if history_grad is not None:
        total = _scaled(grad, gains, HISTORY, sample, GAIN_STRIDES)
        _store_block(history_grad, total, first, samples, GRID, STRIDES[6], TILE, 1, WHOLE_ROWS)
    if noise_grad is not None:
        total = _scaled(grad, gains, NOISE, sample, GAIN_STRIDES)
        if gains[2 * Y] is None and gains[2 * SECOND_OTHER] is not None:
            total = _add(total, _scaled(second, gains, SECOND_OTHER, sample, GAIN_STRIDES))
        _store_block(noise_grad, total, first, samples, GRID, STRIDES[7], TILE, 1, WHOLE_ROWS)
