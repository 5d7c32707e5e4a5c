"""Peak memory of `dvdp train`, and the loader's speed, as the data set grows.

python bench/data_sources.py [--counts 10000 100000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 64
BATCH = 128


def write_data(root: Path, count: int) -> None:
    """The same random pictures as a folder of JPEGs, a zip of them, and an array."""
    rng = np.random.default_rng(0)
    with (
        zipfile.ZipFile(root / "images.zip", "w") as archive,
        open(root / "images.npy", "wb") as npy,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(npy, header)
        for index in range(count):
            pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
            npy.write(pixels.tobytes())
            Image.fromarray(pixels).resize((SIDE, SIDE)).save(jpeg := BytesIO(), "JPEG")
            path = root / "images" / f"class{index % 10}" / f"{index:07d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg.getvalue())
            archive.writestr(str(path.relative_to(root)), jpeg.getvalue())


def train_briefly(data: Path, run: Path) -> tuple[float, float]:
    """Peak resident megabytes and seconds of a short run."""
    command = [sys.executable, "-m", "dvdp", "train", data, "--out", run, "--steps", "30"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--device", "cpu"], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"failed: {command}")
    return usage.ru_maxrss / 1024, time.perf_counter() - start


def loader_speed(data: Path, cache: Path, cache_gb: float) -> float:
    """Images per second from one process."""
    from dvdp.common.config import TrainConfig
    from dvdp.data.sources import open_images
    from dvdp.training.batches import Batches

    config = TrainConfig.from_preset(batch_size=BATCH, flip=True, cache_gb=cache_gb)
    batches = Batches(open_images(data, config, cache), config, 0, 1)
    start, step = time.perf_counter(), 0
    while time.perf_counter() - start < 1:
        batches[step]
        step += 1
    return step * BATCH / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    counts = parser.parse_args().counts
    with tempfile.TemporaryDirectory() as scratch:
        cases = []
        # A child's peak starts from its parent's, so torch is imported only after these.
        for count in counts:
            (root := Path(scratch, str(count))).mkdir()
            write_data(root, count)
            for name in ("images", "images.zip", "images.npy"):
                run = root / f"run-{name}"
                cases.append((count, root / name, run, *train_briefly(root / name, run)))
        print("| data | images | peak MB | seconds | loader, images/s | without the cache |")
        for count, data, run, megabytes, seconds in cases:
            cached, uncached = (loader_speed(data, run / "cache", gb) for gb in (4, 0))
            print(
                f"| {data.name} | {count:,} | {megabytes:.0f} | {seconds:.0f} "
                f"| {cached:,.0f} | {uncached:,.0f} |"
            )


if __name__ == "__main__":
    main()
