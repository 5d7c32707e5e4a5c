"""The conditioning of a run's samples, besides their classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dvdp.data.conditioning import Field
from dvdp.runs.captions import TextEncoder

Prompts = str | Sequence[str] | None


def in_turn(rows: Tensor, numbers: range) -> Tensor:
    """Image i takes row i, and after the last row they start again."""
    return rows[torch.arange(numbers.start, numbers.stop, device=rows.device) % len(rows)]


@dataclass(frozen=True)
class SampleInputs:
    """`dropped` names the `fields` that the network also learnt to do without."""

    fields: Mapping[str, Field]
    dropped: Sequence[str]
    text_encoder: TextEncoder | None

    def rows(self, prompt: Prompts, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """Each field's rows. One that is not `given` is left empty, as in training's dropout."""
        rows = {name: self._checked(name, value) for name, value in given.items()}
        if prompt is not None:
            if (name := self._caption_field()) in rows:
                raise ValueError(f"give either prompt or {name}, not both")
            rows[name] = self._encode(name, prompt)
        for name, field in self.fields.items():
            if name not in rows and name not in self.dropped:
                what = "a prompt" if field.is_caption else f"{name}, of shape {tuple(field.shape)}"
                raise ValueError(f"this model needs {what}")
        return rows | {name: self._empty(name) for name in self.fields if name not in rows}

    def unconditional(self, negative_prompt: str | None) -> dict[str, Any]:
        """What guidance steers away from."""
        blanks: dict[str, Any] = {
            name: self._empty(name) if self.fields[name].is_caption else 0.0
            for name in self.dropped
        }
        if negative_prompt is not None:
            if not isinstance(negative_prompt, str):
                raise TypeError("negative_prompt must be one text, for all images")
            blanks[self._caption_field()] = self._encode(self._caption_field(), negative_prompt)
        return blanks

    def _empty(self, name: str) -> Tensor:
        field = self.fields[name]
        return self._encode(name, "") if field.is_caption else torch.zeros(1, *field.shape)

    def _caption_field(self) -> str:
        for name, field in self.fields.items():
            if field.is_caption:
                return name
        raise ValueError("this model takes no prompt: it has no text encoder")

    def _encode(self, name: str, prompts: str | Sequence[str]) -> Tensor:
        if self.text_encoder is None:
            raise ValueError(f"this model lacks its text_encoder folder: give {name} instead")
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise TypeError("prompt must be a text, or a list of texts")
        return self.text_encoder.encode(texts, name)

    def _checked(self, name: str, value: Any) -> Tensor:
        field, rows = self.fields[name], torch.as_tensor(value)
        shape = tuple(field.shape)
        rows = rows[None] if rows.dim() == len(shape) else rows
        # A sequence of tokens may have any length, and a map any size.
        axis = 0 if field.is_map else -1
        fits = rows.dim() == len(shape) + 1 and len(rows) > 0
        if not fits or (shape and shape[axis] not in (0, rows.shape[1:][axis])):
            raise ValueError(
                f"{name} needs a row of shape {shape} for each image, or one for all; "
                f"got {tuple(torch.as_tensor(value).shape)}"
            )
        if field.is_map and rows.dtype == torch.uint8 and field.dtype != "uint8":
            raise TypeError(f"{name} must be scaled as in training, not given as bytes")
        return rows.to(getattr(torch, field.dtype))
