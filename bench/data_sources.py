"""Start-up time, peak memory and the loader's speed as the data grows, for each way to store it.

python bench/data_sources.py [--counts 10000 100000] [--forms tar parquet] [--keep FOLDER]

The last two forms are the loaders of `datasets` and `webdataset`, on the same files.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from io import BytesIO
from itertools import count as numbers
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

STORED_SIDE, SIDE = 64, 32
BATCH = 128
SHARD = 5000
SECONDS = 0.5  # for which a loader is timed
PATHS = {
    "folder": "classes",
    "metadata": "flat",
    "tar": "tar",
    "parquet": "parquet",
    "npy": "a.npy",
}
FORMS = (*PATHS, "Dataset", "datasets", "webdataset")


def write_data(root: Path, count: int) -> None:
    """The same random JPEGs of ten classes in each form, and as an array."""
    import datasets
    import webdataset

    pixels = np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)
    for name in ("flat", "tar", *(f"classes/{label}" for label in range(10))):
        (root / name).mkdir(parents=True)
    np.save(root / "a.npy", pixels)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=10))
    for start in range(0, count, SHARD):
        rows = []
        with (
            webdataset.TarWriter(str(root / f"tar/{start:07d}.tar")) as tar,
            (root / "flat/metadata.jsonl").open("a") as metadata,
        ):
            for index in range(start, min(count, start + SHARD)):
                name, label = f"{index:07d}.jpg", index % 10
                picture = Image.fromarray(pixels[index]).resize((STORED_SIDE,) * 2)
                picture.save(jpeg := BytesIO(), "JPEG")
                (root / "flat" / name).write_bytes(jpeg.getvalue())
                (root / f"classes/{label}/{name}").hardlink_to(root / "flat" / name)
                metadata.write(json.dumps({"file_name": name, "label": label}) + "\n")
                tar.write({"__key__": name[:-4], "jpg": jpeg.getvalue(), "cls": label})
                rows.append({"image": {"bytes": jpeg.getvalue(), "path": name}, "label": label})
        table = datasets.Dataset.from_list(rows, features)
        table.to_parquet(root / f"parquet/{start:07d}.parquet", batch_size=100)
    their_table(root)


def their_table(root: Path) -> Any:
    import datasets

    return datasets.Dataset.from_parquet(str(root / "parquet/*"), cache_dir=str(root / "arrow"))


def rate(batches: Iterable[Any]) -> float:
    """Images per second, after the first batch."""
    next(batches := iter(batches))
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS and next(batches, None) is not None:
        done += BATCH
    return done / (time.perf_counter() - start)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def ours(root: Path, form: str) -> list[str]:
    from dvdp.common.config import TrainConfig
    from dvdp.data.sources import open_images
    from dvdp.training.batches import Batches

    data, before = their_table(root) if form == "Dataset" else root / PATHS[form], peak_megabytes()
    cached, uncached = (
        TrainConfig.from_preset(batch_size=BATCH, flip=True, cache_gb=gb) for gb in (4, 0)
    )
    with tempfile.TemporaryDirectory() as scratch:
        images, first = timed(lambda: open_images(data, cached, Path(scratch, "cache")))
        fast = rate(map(Batches(images, cached, 0, 1).__getitem__, numbers()))
        peak = peak_megabytes() - before
        images, again = timed(lambda: open_images(data, uncached, Path(scratch, "cache")))
        slow = rate(map(Batches(images, uncached, 0, 1).__getitem__, numbers()))
    return [f"{first:.1f}", f"{again:.1f}", f"{peak:.0f}", f"{fast:,.0f}", f"{slow:,.0f}"]


def fitted(picture: Image.Image) -> np.ndarray:
    return np.array(ImageOps.fit(picture.convert("RGB"), (SIDE, SIDE), Image.Resampling.BICUBIC))


def theirs(root: Path, form: str) -> list[str]:
    from torch.utils.data import DataLoader

    if form == "datasets":
        table = their_table(root).with_transform(
            lambda rows: rows | {"image": list(map(fitted, rows["image"]))}
        )
        loader = DataLoader(table, BATCH, shuffle=True)
    else:
        import webdataset

        stream = webdataset.WebDataset(sorted(map(str, root.glob("tar/*"))), shardshuffle=100)
        samples = stream.shuffle(1000, initial=1000).decode("pil").to_tuple("jpg", "cls")
        loader = DataLoader(samples.map_tuple(fitted, int), BATCH)
    return ["", "", "", "", f"{rate(loader):,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=FORMS)
    parser.add_argument("--keep", type=Path, help="keep the data here, for the next time")
    options = parser.parse_args()
    # Each case has a process of its own, for its peak memory. They share the imports.
    context = get_context("forkserver")
    context.set_forkserver_preload(["dvdp.training.batches", "dvdp.data.sources", "datasets"])
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        print("| data | images | start-up, s | resuming, s | added MB | images/s | uncached |")
        for count in options.counts:
            if not (root := Path(options.keep or scratch, str(count))).exists():
                pool.submit(write_data, root, count).result()
            for form in options.forms:
                cells = pool.submit(theirs if form in FORMS[-2:] else ours, root, form).result()
                print(f"| {form} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
