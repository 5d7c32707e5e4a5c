"""Finds columns by name, and decides which of them are which arguments of the network."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.data.conditioning import MAP, TOKENS, VECTOR, Field, is_picture, numbers_in
from dvdp.data.framing import Framing, Size
from dvdp.data.images import Reading
from dvdp.data.ranges import OTHER, USUAL, depth_of

CAPTION_COLUMNS = ("caption", "text", "txt", "prompt", "captions")
_LEAST_PICTURE_VALUE = 16  # A map that stays below this is a mask, or holds classes.
# Some values of a column, each with the size of its image.
Probe = Callable[[str], Iterable[tuple[Any, Size]]]


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """As it is spelled, or else in another case or without its suffix: `clip` for `clip.npy`."""
    columns, plain = list(columns), name.casefold()
    loose = (c for c in columns if plain in (c.casefold(), c.casefold().rpartition(".")[0]))
    return name if name in columns else next(loose, None)


def first_column(usual: Iterable[str], columns: Collection[str]) -> str | None:
    return next(filter(None, (find_column(name, columns) for name in usual)), None)


def named_column(name: str, columns: Collection[str], source: object) -> str:
    if (column := find_column(name, columns)) is None:
        raise ValueError(f"{source} has no column {name!r}; it has {', '.join(columns) or 'none'}")
    return column


def asked_columns(config: TrainConfig) -> list[tuple[str | None, str]]:
    """The argument, if one is named, and the column of each entry of `condition`."""
    entries = (entry.rpartition("=") for entry in config.condition or ())
    return [(argument.strip() or None, column.strip()) for argument, _, column in entries]


def choose_fields(
    columns: Collection[str],
    probe: Probe,
    config: TrainConfig,
    reading: Reading,
    source: object,
    meant: Collection[str] = (),
) -> dict[str, Field]:
    """The conditioning among `columns`. Those in `meant` are used without being asked for."""
    if reading.conditioning is not None:
        for field in reading.conditioning.values():
            if missing := [column for column in field.columns if column not in columns]:
                raise ValueError(f"the run is conditioned on {missing[0]}, which {source} lacks")
        return dict(reading.conditioning)
    asked = {named_column(c, columns, source): argument for argument, c in asked_columns(config)}
    if config.condition is None:
        asked = dict.fromkeys(c for c in columns if c in meant or _argument(c) in reading.takes)
    fields: dict[str, Field] = {}
    if caption := _caption_column(columns, config, source):
        named = asked.pop(caption, None) or _argument(caption)
        if named == _argument(caption) and named not in reading.takes:
            named = TOKENS if TOKENS in reading.takes else VECTOR
        fields[named] = Field((caption,), is_caption=True)
    # Columns with an argument of their own come first, so that no other takes it.
    for column in sorted(asked, key=lambda c: not (asked[c] or _argument(c) in reading.takes)):
        try:
            _add(fields, column, asked[column], list(probe(column)), config, reading.takes)
        except ValueError as error:
            raise ValueError(f"cannot condition on {column} in {source}: {error}") from error
    used = {column for field in fields.values() for column in field.columns}
    if config.condition != () and (idle := [column for column in columns if column not in used]):
        captions = not caption and first_column(CAPTION_COLUMNS, idle)
        say(
            f"not using {', '.join(idle[:12])}{', ...' * (len(idle) > 12)} in {source}: see "
            f"{'--text-encoder, ' * bool(captions)}--condition and --label-column"
        )
    return fields


def _argument(column: str) -> str:
    return re.sub(r"\W", "_", re.sub(r"\.(\w{2,4})$", "", column))


def _caption_column(columns: Collection[str], config: TrainConfig, source: object) -> str | None:
    if config.caption_column and not config.text_encoder:
        raise ValueError("caption_column needs a text_encoder, to turn the captions into numbers")
    if not config.text_encoder:
        return None
    usual = first_column(CAPTION_COLUMNS, columns) or CAPTION_COLUMNS[0]
    return named_column(config.caption_column or usual, columns, source)


def _add(
    fields: dict[str, Field],
    column: str,
    argument: str | None,
    probed: Sequence[tuple[Any, Size]],
    config: TrainConfig,
    takes: Collection[str],
) -> None:
    """Adds a column under its own name, or else the one that the network has for its kind."""
    usable, problem = [], "it has no values"
    for value, size in probed:
        try:
            usable.append((numbers_in(value), size, value))
        except ValueError as error:
            problem = f"{error}; captions need --text-encoder, and classes --label-column"
    if not usable:
        raise ValueError(problem)
    (first, size, value), name = usable[0], argument or _argument(column)
    field = Field((column,), first.shape)
    if name != TOKENS:
        field = _as_map(field, size, Framing.of(config).size, is_picture(value)) or field
    if not argument and name not in takes:
        is_vector = first.squeeze().ndim < 2
        usual = (MAP,) if field.is_map else (VECTOR, TOKENS) if is_vector else (TOKENS,)
        free = (n for n in usual if n in takes and (n not in fields or n != TOKENS))
        name = next((n for n in free if n not in fields or not fields[n].is_caption), name)
    dtype = np.result_type(*(array.dtype for array, *_ in usable))
    if is_picture(value) or name == MAP:
        bright = max(array.max() for array, *_ in usable) >= _LEAST_PICTURE_VALUE
        field = replace(field, white=USUAL[depth_of(dtype) if bright else OTHER][1])
    elif name == VECTOR and first.squeeze().ndim < 2:
        field = replace(field, shape=(first.size,))
    elif name == TOKENS and first.ndim < 2:
        field = replace(field, shape=(1, first.size))
    elif dtype.kind != "f" and name != TOKENS:
        # In text, 2 may be followed by 2.5.
        whole = "bool" if dtype.kind == "b" else "int64"
        field = replace(field, dtype="float32" if isinstance(value, str) else whole)
    fields[name] = _joined(fields[name], field, name) if name in fields else field


def _joined(first: Field, second: Field, name: str) -> Field:
    """Vectors end to end, and maps channel by channel."""
    if name not in (VECTOR, MAP) or first.is_caption or first.shape[1:] != second.shape[1:]:
        raise ValueError(f"{first.column} is the network's {name} already, and has another shape")
    parts = (*(first.parts or [first]), second) if first.is_map else ()
    shape = first.shape[0] + second.shape[0], *first.shape[1:]
    return Field((*first.columns, *second.columns), shape, is_map=first.is_map, parts=parts)


def _as_map(field: Field, image: Size, size: Size, is_file: bool) -> Field | None:
    """A picture, or an array with the image's size or a whole multiple or fraction of it."""
    shape = (1, *field.shape) if len(field.shape) == 2 else field.shape
    if len(shape) != 3:
        return None
    layouts = [(False, shape[0], shape[1:])] * (not is_file) + [(True, shape[2], shape[:2])]
    for last, channels, own in layouts:
        whole = not max(own[0], image[0]) % max(1, min(own[0], image[0]))
        if whole and own[0] > 1 and own[0] * image[1] == own[1] * image[0]:
            if not any(side * own[0] % image[0] for side in size):
                size = size[0] * own[0] // image[0], size[1] * own[0] // image[0]
        elif not is_file:
            continue
        return replace(field, shape=(channels, *size), is_map=True, channels_last=last)
    return None
