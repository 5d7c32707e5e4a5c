"""What a network is given beside each image: which columns, under which names, in what form."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dvdp.common.config import TrainConfig
from dvdp.common.progress import say
from dvdp.data.framing import Framing, Size, Window, frame_map
from dvdp.data.image_input import SUFFIXES, Picture, as_numpy, stored_array
from dvdp.data.images import Conditioning, Reading
from dvdp.data.ranges import OTHER, USUAL, depth_of

TOKENS, VECTOR, MAP = "encoder_hidden_states", "embedding", "hint"
CAPTION_COLUMNS = ("caption", "text", "txt", "prompt", "captions")
_LEAST_PICTURE_VALUE = 16  # A map that stays below this is a mask, or holds classes.
_ASPECT_SLACK = 0.05
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")  # Its comma may not be a decimal one.
_PROBLEM = b"\0problem:"  # begins the message that is stored in place of a bad value

Record = Mapping[str, Any]  # an image's value in each column
# Some values of a column, each with the size of its image.
Probe = Callable[[str], Iterable[tuple[Any, Size]]]


def _decoded(value: Any) -> np.ndarray | Picture:
    """The numbers in an array, a file's bytes, or a list that is written out as text."""
    if isinstance(value, bytes):
        return Picture.decode(value) if (array := stored_array(value)) is None else array
    if isinstance(value, Image.Image):
        return Picture.of(value)
    try:
        array = as_numpy(_parsed(value) if isinstance(value, str) else value)
        if (
            array := array.astype(float) if array.dtype.kind == "U" else array
        ).dtype.kind in "buif":
            return array
    except ValueError:
        pass
    hint = "; write 1250 or 1.25" * bool(isinstance(value, str) and _GROUPED.fullmatch(value))
    raise ValueError(f"expected numbers or an image, got {value!r:.40}{hint}")


def _parsed(text: str) -> Any:
    """A number, or a list as JSON, Python or NumPy prints it."""
    if not text.lstrip().startswith("["):
        return float(text if _GROUPED.fullmatch(text) else text.replace(",", "."))
    quoted = re.sub(r"[^\s,[\]]+", r'"\g<0>"', text)
    return json.loads(re.sub(r'(?<=["\]])\s+(?=["[])', ",", quoted))


def numbers_in(value: Any) -> np.ndarray:
    """A picture gives (H, W, C)."""
    if isinstance(found := _decoded(value), np.ndarray):
        return found
    return found.values()[..., :1] if found.is_gray else found.values()


@dataclass(frozen=True)
class Field:
    """One argument of the network. Several columns are joined into one vector."""

    columns: tuple[str, ...]
    shape: tuple[int, ...] = ()  # for one image
    dtype: str = "float32"
    is_map: bool = False  # (C, H, W), cropped and mirrored with the image
    is_caption: bool = False
    channels_last: bool = False  # as the data has a map
    white: float = 1  # what a picture's values are divided by

    @classmethod
    def all_of(cls, facts: Mapping[str, Any]) -> dict[str, "Field"]:
        """From what a run stores about its data."""
        return {
            name: cls(**stored | {key: tuple(stored[key]) for key in ("columns", "shape")})
            for name, stored in facts.get("conditioning", {}).items()
        }

    @property
    def column(self) -> str:
        return "+".join(self.columns)

    def read(self, record: Record, window: Window) -> Any:
        """The argument for one image: text, or an array. Raises ValueError if it is unusable."""
        if missing := [column for column in self.columns if record.get(column) is None]:
            raise ValueError(f"it has no {missing[0]}")
        values = [record[column] for column in self.columns]
        for column, value in zip(self.columns, values, strict=True):
            if isinstance(value, bytes) and value.startswith(_PROBLEM):
                raise ValueError(f"its {column}: {value.removeprefix(_PROBLEM).decode()}")
        if self.is_caption:
            return _caption(values[0])
        arrays = [numbers_in(value) for value in values]
        array = np.concatenate([a.ravel() for a in arrays]) if len(arrays) > 1 else arrays[0]
        if not np.isfinite(array).all():
            raise ValueError(f"its {self.column} has NaN or infinite values")
        if array.dtype.kind == "f" and self.dtype != "float32" and (array % 1).any():
            raise ValueError(f"its {self.column} has fractions, and the first ones are integers")
        if self.is_map:
            array = self._framed(array, window)
        elif array.squeeze().shape == tuple(side for side in self.shape if side != 1):
            array = array.reshape(self.shape)
        if array.shape != self.shape:
            raise ValueError(f"its {self.column} has the shape {array.shape}, not {self.shape}")
        return array.astype(self.dtype)

    def stored(self, value: Any) -> bytes:
        """A column's value as bytes, from which `read` gives the same, or the same error."""
        if isinstance(value, bytes):
            return value
        try:
            return (
                _caption(value).encode(errors="replace")
                if self.is_caption
                else npy_bytes(numbers_in(value))
            )
        except ValueError as error:
            return _PROBLEM + str(error).encode(errors="replace")

    def _framed(self, array: np.ndarray, window: Window) -> np.ndarray:
        if array.ndim not in (2, 3) or not array.size:
            return array
        planes = array.transpose(2, 0, 1) if self.channels_last and array.ndim == 3 else array
        planes = planes.reshape(-1, *planes.shape[-2:])
        nearest = planes.dtype.kind != "f" and self.white == 1
        planes = frame_map(planes, window, self.shape[1:], nearest)
        if {len(planes), self.shape[0]} == {1, 3}:  # gray files among colored ones
            planes = np.broadcast_to(planes.mean(0), self.shape)
        return planes if self.white == 1 else planes / self.white

    def check_aspect(self, record: Record, image: Sequence[int]) -> None:
        """A map of another shape than its image would be cropped to show other things."""
        if self.is_map:
            shape = numbers_in(record[self.column]).shape
            height, width = shape[:2] if self.channels_last else shape[-2:]
            if abs(height * image[1] / (width * image[0]) - 1) > _ASPECT_SLACK:
                raise ValueError(
                    f"its {self.column} is {height}×{width}, and it is {image[0]}×{image[1]}"
                )


def _caption(value: Any) -> str:
    """Of several, the first."""
    value = value[0] if isinstance(value, list | tuple) and value else value
    text = value.decode("utf-8-sig") if isinstance(value, bytes) else value
    if not isinstance(text, str):
        raise ValueError(f"a caption must be text, got {value!r:.40}")
    return text.strip()


def read_record(fields: Mapping[str, Field], record: Record, window: Window) -> dict[str, Any]:
    return {name: field.read(record, window) for name, field in fields.items()}


def stacked(fields: Mapping[str, Field], rows: Sequence[Mapping[str, Any]]) -> Conditioning:
    """A batch of what `read_record` gave for each image."""
    return {
        name: (list if field.is_caption else np.stack)([row[name] for row in rows])  # type: ignore[operator]
        for name, field in fields.items()
    }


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
    is_picture = isinstance(_decoded(value), Picture)
    field = Field((column,), first.shape)
    if name != TOKENS:
        field = _as_map(field, size, Framing.of(config).size, is_picture) or field
    if not argument and name not in takes:
        is_vector = first.squeeze().ndim < 2
        usual = (MAP,) if field.is_map else (VECTOR, TOKENS) if is_vector else (TOKENS,)
        free = (n for n in usual if n in takes and (n not in fields or _is_vector(fields, n)))
        name = next(free, name)
    dtype = np.result_type(*(array.dtype for array, *_ in usable))
    if is_picture or name == MAP:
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
    if name in fields:
        if not (_is_vector(fields, name) and len(field.shape) == 1):
            raise ValueError(f"{fields[name].column} is the network's {name} already")
        field = Field((*fields[name].columns, column), (fields[name].shape[0] + first.size,))
    fields[name] = field


def _is_vector(fields: Mapping[str, Field], name: str) -> bool:
    return name == VECTOR and len(fields[name].shape) == 1


def _as_map(field: Field, image: Size, size: Size, is_picture: bool) -> Field | None:
    """A picture, or an array with the image's size or a whole multiple or fraction of it."""
    shape = (1, *field.shape) if len(field.shape) == 2 else field.shape
    if len(shape) != 3:
        return None
    layouts = [(False, shape[0], shape[1:])] * (not is_picture) + [(True, shape[2], shape[:2])]
    for last, channels, own in layouts:
        whole = not max(own[0], image[0]) % max(1, min(own[0], image[0]))
        if whole and own[0] > 1 and own[0] * image[1] == own[1] * image[0]:
            if not any(side * own[0] % image[0] for side in size):
                size = size[0] * own[0] // image[0], size[1] * own[0] // image[0]
        elif not is_picture:
            continue
        return replace(field, shape=(channels, *size), is_map=True, channels_last=last)
    return None


def read_conditioning(path: Path, field: Field, size: Sequence[int] | None = None) -> Tensor:
    """Rows of `field`, as training would give them, from an .npy, an image, or a folder of those.

    A map is scaled to cover `size`, which is the field's own by default.
    """
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in files if file == path or file.suffix.lower() in (".npy", *SUFFIXES)]
    if not files:
        raise ValueError(f"no .npy or image files in {path}")
    sides = tuple(size or field.shape[1:]) if field.is_map else (1, 1)
    window, rows = Window(sides, (0, 0), sides), []  # type: ignore[arg-type]
    field = replace(field, columns=(field.column,))
    field = replace(field, shape=(field.shape[0], *sides)) if field.is_map else field
    for file in files:
        try:
            found = _decoded(content := file.read_bytes())
            if isinstance(found, Picture):
                rows.append(
                    replace(field, channels_last=True).read({field.column: content}, window)
                )
                continue
            many = found.size != np.prod(field.shape)
            if field.is_map:
                many = found.ndim == 4 or (found.ndim == 3 and field.shape[0] == 1)
            rows += [
                field.read({field.column: row}, window) for row in (found if many else [found])
            ]
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file}: {error}") from error
    return torch.from_numpy(np.stack(rows))


def npy_bytes(array: np.ndarray) -> bytes:
    np.save(content := BytesIO(), array)
    return content.getvalue()
