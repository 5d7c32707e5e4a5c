"""A convolution as a list of products for the kernel, and the choice of its tiles.

csrc/fused_conv/hopper_tile.h explains chunks, strips and halos.
"""

from itertools import accumulate, product
from typing import NamedTuple

from .operands import Resampling

CHUNK = 64
# What fits in the kernel's arguments.
MOST_CHUNKS, MOST_TAPS = 80, 400
# Of each image: a call with two inputs, or with one and two bypassed ones, then fits.
MOST_CHANNELS = 20 * CHUNK
# The rows and strips of the tiles that are compiled. Only the first is too large to be split.
TILES = ((16, 2), (8, 2), (4, 4), (2, 8), (4, 2), (4, 1))
_MOST_SPLITS = 8
# Microseconds for each unit of `loads`, guessed so far. bench/fused_conv_tiles.py fits them.
COSTS = {
    "products": 0.017,
    "taps": 0.05,
    "taps of all blocks": 0.04,
    "halos": 0.01,
    "strips": 0.05,
    "tiles": 0.3,
    "first halo": 0.04,
    "last store": 0.05,
    "cluster": 0.6,
    "cluster's blocks": 0.02,
    "cluster's sums": 0.1,
    "crowding": 2.0,
    "overcrowding": 0.2,
}


class Geometry(NamedTuple):
    """The sides are those of the smaller of input and output."""

    samples: int
    height: int
    width: int
    outputs: int
    in_step: int
    out_step: int


class Tap(NamedTuple):
    matrix: int  # the weight, or the bypass's
    position: int  # in the kernel's window, row by row
    column: int
    down: int  # the shift in the halo, where 1 is none
    right: int


class Chunk(NamedTuple):
    source: int  # two inputs, then two bypassed images
    channel: int
    column: int
    row_phase: int  # which pixel of each 2×2 block is read when reducing
    column_phase: int
    normalised: bool
    bordered: bool


class Tiling(NamedTuple):
    rows: int
    strips: int
    splits: int  # blocks that share each tile's chunks
    blocks: int  # for each of those shares


Products = list[tuple[Chunk, list[Tap]]]


def _along_one_axis(resampling: Resampling, side: int) -> list[list[tuple[int, int]]]:
    """For each phase of the input, the taps' positions and shifts."""
    if resampling is Resampling.REDUCE:
        return [[(1, 1)], [(0, 0), (2, 1)]]
    if resampling is Resampling.ENLARGE:
        # For an even output. An odd one takes one from the position, and adds one to the shift.
        return [[(3, 0), (1, 1)]]
    return [[(position, position + 1 - side // 2) for position in range(side)]]


def products(
    channels: tuple[int, ...], resampling: Resampling, side: int, normalised: bool, splits: int
) -> Products:
    """`channels` are those of the four sources."""
    matrices: tuple[Products, Products] = [], []
    for matrix, found in enumerate(matrices):
        own, size = channels[2 * matrix : 2 * matrix + 2], 1 if matrix else side
        phases = list(enumerate(_along_one_axis(resampling, size)))
        for source, (count, start) in enumerate(zip(own, accumulate((0, *own)), strict=False)):
            for channel, (row, rows), (phase, columns) in product(
                range(0, count, CHUNK), phases, phases
            ):
                column = start + channel
                flags = normalised and not matrix, size > 1
                taps = [
                    Tap(matrix, y * size + x, column, down, right)
                    for (y, down), (x, right) in product(rows, columns)
                ]
                found.append(
                    (Chunk(2 * matrix + source, channel, column, row, phase, *flags), taps)
                )
    # Each block's share has its part of both, the long chunks first: the short ones load meanwhile.
    return [
        found[index]
        for share in range(splits)
        for found in matrices
        for index in range(share * len(found) // splits, (share + 1) * len(found) // splits)
    ]


def count_tiles(geometry: Geometry, rows: int, strips: int) -> int:
    all_strips = geometry.samples * -(-geometry.height // rows) * -(-geometry.width // 8)
    return -(-all_strips // strips) * -(-geometry.outputs // 128) * geometry.out_step**2


def tilings(geometry: Geometry, chunks: int, processors: int) -> list[Tiling]:
    found = []
    for rows, strips in TILES:
        tiles = count_tiles(geometry, rows, strips)
        found.append(Tiling(rows, strips, 1, min(tiles, processors)))
        if (rows, strips) != TILES[0]:
            most = min(_MOST_SPLITS, chunks, processors // tiles)
            found += [Tiling(rows, strips, splits, tiles) for splits in range(2, most + 1)]
    return found


def loads(geometry: Geometry, work: Products, tiling: Tiling, processors: int) -> dict[str, float]:
    """What the time of a call is proportional to, as far as it depends on the tiling."""
    rows, strips, splits, blocks = tiling
    waves = -(-count_tiles(geometry, rows, strips) // blocks)
    chunks, halo = -(-len(work) // splits), (rows + 2) * strips
    taps = sum(len(taps) for _, taps in work) / len(work) * chunks
    busy, shared = blocks * splits / processors, splits > 1
    return {
        "products": waves * taps * rows * strips,
        "taps": waves * taps,
        "taps of all blocks": waves * taps * busy,
        "halos": waves * chunks * halo,
        "strips": waves * chunks * strips,
        "tiles": waves,
        "first halo": halo * work[0][0].normalised,
        "last store": rows * strips,
        "cluster": shared,
        "cluster's blocks": splits,
        "cluster's sums": shared * rows * strips / splits,
        # The next kernel fetches its first matrices early only on processors that are free.
        "crowding": min(max(busy - 0.5, 0), 0.5),
        # A cluster needs its processors in one partition of the chip, so some stay unused.
        "overcrowding": (splits > 2 and busy > 0.91) * taps,
    }


def microseconds(geometry: Geometry, work: Products, tiling: Tiling, processors: int) -> float:
    found = loads(geometry, work, tiling, processors)
    return sum(COSTS[name] * load for name, load in found.items())


def choose_tiling(geometry: Geometry, work: Products, processors: int) -> Tiling:
    """By a model, since timing the choices would cost each user seconds, and repeatability."""
    choices = tilings(geometry, len(work), processors)
    return min(choices, key=lambda tiling: microseconds(geometry, work, tiling, processors))
