"""Captions as conditioning, through a text encoder of transformers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dvdp.common.extras import import_extra
from dvdp.common.progress import progress_bar, say
from dvdp.data.blobs import Blobs
from dvdp.data.conditioning import TOKENS
from dvdp.data.images import Batch, Images, View

_MOST_TOKENS = 128  # The network attends to each, padding included.
_AT_ONCE = 32


def _load(source: str) -> tuple[Any, Any]:
    """The tokenizer and the text encoder, of a model or else of a diffusers pipeline."""
    transformers, problem = import_extra("transformers", "text"), None
    for model_folder, tokenizer_folder in (("", ""), ("text_encoder", "tokenizer")):
        try:
            config = transformers.AutoConfig.from_pretrained(source, subfolder=model_folder)
        except (OSError, ValueError) as error:
            problem = problem or str(error).splitlines()[0]
            continue
        config = getattr(config, "text_config", None) or config  # CLIP's text tower alone
        kind = transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # T5 without its decoder
            kind = transformers.AutoModelForTextEncoding
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, subfolder=tokenizer_folder)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # It would list CLIP's unused weights.
        try:
            model, report = kind.from_pretrained(
                source, subfolder=model_folder, config=config, output_loading_info=True
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
        if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
            raise ValueError(f"the text encoder in {source} lacks weights, such as {min(missing)}")
        return tokenizer, model
    raise OSError(f"no text encoder in {source}: {problem}")


class TextEncoder:
    def __init__(self, source: str | Path, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            self.tokenizer, model = _load(str(source))
        self.model, self.device = model.float().to(device).eval(), device
        positions = getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS
        self.length = min(self.tokenizer.model_max_length, positions, _MOST_TOKENS)
        self._has_cut = False

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def encode(self, captions: Sequence[str], name: str) -> Tensor:
        """Each token's state, (N, L, D), if `name` is "encoder_hidden_states", else (N, D)."""
        # CLIP and SigLIP have a summary of their own, and are used without a mask.
        contrastive = "lip" in self.model.config.model_type
        padding = "max_length" if contrastive or name == TOKENS else "longest"
        empty = "" if self.tokenizer("").input_ids else " "  # It must give at least one token.
        texts = [text or empty for text in captions]
        tokens = self.tokenizer(
            texts,
            padding=padding,
            truncation=True,
            max_length=self.length,
            return_tensors="pt",
            return_attention_mask=True,
        ).to(self.device)
        mask = tokens.attention_mask
        if not self._has_cut and mask.sum(1).max() == self.length:
            self._has_cut = True
            say(f"captions are cut off after {self.length} tokens")
        with torch.autocast(self.device.type, enabled=False):
            output = self.model(tokens.input_ids, attention_mask=None if contrastive else mask)
        if contrastive:
            return output.last_hidden_state if name == TOKENS else output.pooler_output  # type: ignore[no-any-return]
        states = output.last_hidden_state * mask[..., None]
        return states if name == TOKENS else states.sum(1) / mask.sum(1, keepdim=True)  # type: ignore[no-any-return]


def _key(caption: str) -> int:
    digest = hashlib.blake2b(caption.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class Captioned(View):
    """Images whose captions become embeddings: from a cache, or else from the encoder.

    The cache holds each distinct caption once, for as many as fit in `room` bytes.
    """

    encoder: Callable[[], TextEncoder]  # A rank loads one only if the cache lacks a caption.

    def __init__(self, images: Images, encoder: TextEncoder, cache: Path, room: float) -> None:
        super().__init__(images)
        self.name = next(name for name, field in images.conditioning.items() if field.is_caption)
        self.null = encoder.encode([""], self.name)[0].cpu()
        field = replace(images.conditioning[self.name], shape=tuple(self.null.shape))
        self.conditioning = {**images.conditioning, self.name: field}
        rows = self._encode_all(encoder, int(room // self.null.nbytes))
        self._cache = Blobs(cache.absolute() / f"captions-{images.fingerprint}", rows)

    def _encode_all(self, encoder: TextEncoder, most: int) -> Iterator[tuple[int, bytes]]:
        def distinct() -> Iterator[str]:
            seen: set[int] = set()
            for caption in self.captions():
                if (key := _key(caption)) not in seen:
                    seen.add(key)
                    yield caption

        captions = iter(progress_bar("encoding", islice(distinct(), most), unit="caption"))
        while some := list(islice(captions, _AT_ONCE)):
            rows = encoder.encode(some, self.name).cpu().numpy()
            yield from zip(map(_key, some), (row.tobytes() for row in rows), strict=True)

    def embedded(self, conditioning: dict[str, Any]) -> dict[str, Tensor]:
        captions = conditioning[self.name]
        rows = torch.empty(len(captions), *self.null.shape)
        missing = []
        for place, key in enumerate(map(_key, captions)):
            if key in self._cache:
                rows[place].view(-1).numpy()[:] = np.frombuffer(self._cache[key], np.float32)
            else:
                missing.append(place)
        for start in range(0, len(missing), _AT_ONCE):
            some = missing[start : start + _AT_ONCE]
            rows[some] = self.encoder().encode([captions[n] for n in some], self.name).cpu()
        return conditioning | {self.name: rows}

    def finish(self, batch: Batch) -> Batch:
        return self.source.finish(batch._replace(conditioning=self.embedded(batch.conditioning)))
