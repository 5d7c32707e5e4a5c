"""What a network is given beside each image, and how that is read from a column's values."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dvdp.data.framing import Window, frame_map
from dvdp.data.image_input import SUFFIXES, Picture, as_numpy, stored_array
from dvdp.data.images import Conditioning

TOKENS, VECTOR, MAP = "encoder_hidden_states", "embedding", "hint"
_ASPECT_SLACK = 0.05
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")  # Its comma may not be a decimal one.
_PROBLEM = b"\0problem:"  # begins the message that is stored in place of a bad value

Record = Mapping[str, Any]  # an image's value in each column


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


def is_picture(value: Any) -> bool:
    return isinstance(_decoded(value), Picture)


def numbers_in(value: Any) -> np.ndarray:
    """A picture gives (H, W, C)."""
    if isinstance(found := _decoded(value), np.ndarray):
        return found
    return found.values()[..., :1] if found.is_gray else found.values()


@dataclass(frozen=True)
class Field:
    """One argument of the network. Several columns are joined into one vector, or one map."""

    columns: tuple[str, ...]
    shape: tuple[int, ...] = ()  # for one image
    dtype: str = "float32"
    is_map: bool = False  # (C, H, W), cropped and mirrored with the image
    is_caption: bool = False
    channels_last: bool = False  # as the data has a map
    white: float = 1  # what a picture's values are divided by
    parts: tuple["Field", ...] = ()  # of a map that has the channels of several

    @classmethod
    def all_of(cls, facts: Mapping[str, Any]) -> dict[str, "Field"]:
        """From what a run stores about its data."""
        return {name: cls._of(stored) for name, stored in facts.get("conditioning", {}).items()}

    @classmethod
    def _of(cls, stored: dict[str, Any]) -> "Field":
        tuples: dict[str, Any] = {key: tuple(stored[key]) for key in ("columns", "shape")}
        tuples["parts"] = tuple(map(cls._of, stored.get("parts", ())))
        return cls(**stored | tuples)

    @property
    def column(self) -> str:
        return "+".join(self.columns)

    def read(self, record: Record, window: Window) -> Any:
        """The argument for one image: text, or an array. Raises ValueError if it is unusable."""
        if self.parts:
            return np.concatenate([part.read(record, window) for part in self.parts])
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
        for part in self.parts:
            part.check_aspect(record, image)
        if self.is_map and not self.parts:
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
    field = replace(field, columns=(field.column,), parts=())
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
