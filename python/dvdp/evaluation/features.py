"""The networks that turn images into features, and the cache of a reference set's features."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from dvdp.common.extras import import_extra
from dvdp.common.files import atomic_path
from dvdp.common.progress import progress_bar, say
from dvdp.evaluation.class_token import class_token, use_our_linears

# Of the file that torch-fidelity and pytorch-fid both publish: TensorFlow's 2015 Inception.
CANONICAL_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CACHE_FORMAT = 1  # part of each entry's name; raise it when the same input gives other features
_BATCH = {"cpu": 8, "cuda": 128}


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """cuDNN rounds float32 to TF32 by default, which would tie a score to the GPU."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@dataclass(frozen=True)
class Features:
    """A feature network, and the words that state its protocol."""

    name: str
    resize: str
    side: int
    weights: str  # a hash
    device: torch.device
    forward: Callable[[Tensor], Tensor]  # uint8 RGB (N, 3, H, W) to (N, D)

    @property
    def canonical(self) -> bool:
        return self.weights == CANONICAL_SHA256

    def width(self) -> int:
        """How many features an image has."""
        return self.of([torch.zeros(1, 3, 8, 8, dtype=torch.uint8)], 1, "features").shape[1]

    @torch.no_grad()
    def of(self, batches: Iterable[Tensor], count: int, title: str) -> Tensor:
        """The features, on the CPU, of the `count` images in `batches`."""
        found, done = torch.empty(0), 0
        with progress_bar(title, total=count, unit="image", leave=False, delay=2) as bar:
            for batch in batches:
                for images in batch.split(_BATCH[self.device.type]):
                    with exact_convolutions():
                        rows = self.forward(images.to(self.device))
                    found = found if done else torch.empty(count, rows.shape[1])
                    found[done : done + len(rows)] = rows
                    done += len(rows)
                    bar.update(len(rows))
        if not all(rows.isfinite().all() for rows in found.split(4096)):
            raise FloatingPointError(f"the features from {self.name} are not finite")
        return found

    def cached(self, batches: Callable[[], Iterable[Tensor]], count: int) -> Tensor:
        """As `of`, but kept on disk under a hash of the pixels, the weights and the resize."""
        digest = hashlib.sha256(f"{_CACHE_FORMAT} {self.weights} {self.resize} {count}".encode())
        for batch in batches():
            digest.update(f"{tuple(batch.shape[1:])}".encode())
            digest.update(batch.contiguous().numpy().data)
        path = cache_folder() / f"{digest.hexdigest()[:32]}.safetensors"
        with suppress(OSError, SafetensorError, KeyError):
            return load_file(path)["features"]
        found = self.of(batches(), count, "reference")
        try:
            with atomic_path(path, f"{path.stem}-{os.getpid()}") as draft:
                save_file({"features": found}, draft)
        except (OSError, SafetensorError) as error:
            say(f"the reference's features are not cached: {error}")
        return found


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dvdp" / "features"


def load_features(source: str | os.PathLike[str], device: torch.device) -> Features:
    """`source` is "inception", a file of its weights, or a DINOv2's folder or name on the hub."""
    path = Path(source).expanduser()
    with torch.random.fork_rng(devices=[]):
        if source == "inception":
            return _inception(None, device)
        if path.is_file() or path.suffix in (".pth", ".pt"):
            return _inception(path, device)
        return dinov2(str(path) if path.is_dir() else str(source), device)


def dinov2(
    source: str, device: torch.device, side: int = 224, dtype: torch.dtype = torch.float32
) -> Features:
    """A smaller `side` or `dtype` is a cheaper protocol, with a scale of its own."""
    transformers = import_extra("transformers", "eval")
    try:
        kind = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False).model_type
    except (OSError, ValueError) as error:
        raise OSError(
            f"cannot load the features {source} (a DINOv2's folder or name on the Hugging Face "
            f"hub, 'inception', or a file of Inception weights): {error}"
        ) from error
    if not kind.startswith("dinov2"):
        raise ValueError(f"{source} is a {kind} model, not a DINOv2")
    model, report = transformers.AutoModel.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{source} lacks the weights {min(report['missing_keys'])}")
    weights = _hash_weights(model)
    model = model.to(device, dtype).eval()
    use_our_linears(model)
    mean, std = (
        255 * torch.tensor(values, device=device).view(3, 1, 1)
        for values in (_IMAGENET_MEAN, _IMAGENET_STD)
    )

    def forward(images: Tensor) -> Tensor:
        resized = F.interpolate(images.float(), side, mode="bicubic", antialias=True)
        pixels = (resized.clamp(0, 255) - mean) / std
        return class_token(model, pixels.to(dtype)).float()

    name = f"DINOv2 class token, {model.config.hidden_size} values ({source})"
    resize = f"bicubic with antialiasing to {side}×{side}"
    resize += "" if dtype == torch.float32 else f", in {dtype}"
    return Features(name, resize, side, weights, device, forward)


def _hash_weights(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def _inception(path: Path | None, device: torch.device) -> Features:
    library = import_extra("torch_fidelity.feature_extractor_inceptionv3", "fid")
    path = path or _download_inception(library.URL_INCEPTION_V3)
    with path.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        # The library would unpickle anything, so it only gets a file that holds plain tensors.
        torch.load(path, "cpu", weights_only=True)
        model: Any = library.FeatureExtractorInceptionV3("inception", ["2048"], str(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, LookupError) as error:
        raise ValueError(f"{path} does not hold the weights of FID's Inception") from error
    model.to(device)
    origin = "canonical weights" if weights == CANONICAL_SHA256 else f"not canonical: {path}"
    name = f"Inception-v3 pool, 2048 values ({origin})"
    resize = "TensorFlow 1's bilinear to 299×299"
    return Features(name, resize, 299, weights, device, lambda images: model(images)[0])


def _download_inception(url: str) -> Path:
    """Into the place where torch-fidelity keeps it."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), CANONICAL_SHA256)
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot download {url} ({error}); give a copy as --features") from error
    return path
