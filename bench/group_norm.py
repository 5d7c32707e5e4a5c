"""Times `group_norm` against eager PyTorch and torch.compile, and rewrites its docs' table.

python bench/group_norm.py NAME    # writes bench/results/group_norm-NAME.json
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import dvdp_kernels as dk
from common.doc_tables import fill, hardware_of, setup_of, table
from common.machine import describe_machine

ROOT = Path(__file__).parent.parent
PAGE, RESULTS = ROOT / "docs" / "group_norm.md", ROOT / "bench" / "results"
GROUPS = 32
SHAPES = [(1, 256, 8, 8), (1, 320, 64, 64), (32, 128, 32, 32)]
DTYPES = ("bfloat16", "float32")
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def plain(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    y = F.group_norm(x, GROUPS, weight, bias)
    return F.silu(torch.addcmul(shift[..., None, None], y, 1 + scale[..., None, None]))


def fused(x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return dk.group_norm(x, GROUPS, weight, bias, scale=scale, shift=shift, silu=True)


def microseconds(function: Callable[..., Tensor], inputs: list[Tensor], backward: bool) -> float:
    inputs = [tensor.detach().requires_grad_(backward) for tensor in inputs]
    grad = torch.randn_like(inputs[0])

    def run() -> None:
        y = function(*inputs)
        if backward:
            torch.autograd.grad(y, inputs, grad)

    for _ in range(3):
        run()
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return round(1e6 * timer.blocked_autorange(min_run_time=0.2).median, 1)


def measure(
    shape: tuple[int, ...], layout: str, dtype: str, device: str, compiled: bool
) -> list[dict[str, Any]]:
    draw = partial(torch.randn, device=device, dtype=getattr(torch, dtype))
    x = draw(shape).to(memory_format=LAYOUTS[layout])
    inputs = [x, *draw(2, shape[1]), *draw(2, *shape[:2])]
    torch.compiler.reset()
    contenders: dict[str, Any] = {
        "ours": (fused, inputs),
        "eager": (plain, inputs),
        "ours alone": (lambda x, *affine: dk.group_norm(x, GROUPS, *affine), inputs[:3]),
        "eager alone": (lambda x, *affine: F.group_norm(x, GROUPS, *affine), inputs[:3]),
    }
    if compiled:
        contenders["compiled"] = torch.compile(plain, dynamic=False), inputs
    return [
        {"shape": shape, "layout": layout, "dtype": dtype, "backward": backward}
        | {"us": {name: microseconds(*call, backward) for name, call in contenders.items()}}
        for backward in (False, True)
    ]


def write_tables(page: Path) -> None:
    for path in sorted(RESULTS.glob("group_norm-*.json")):
        report, cells = json.loads(path.read_text()), {}
        for row in report["rows"]:
            us, label = row["us"], ("×".join(map(str, row["shape"])), row["layout"], row["dtype"])
            gains = f"{min(us['eager'], us.get('compiled', us['eager'])) / us['ours']:.1f}×"
            alone = f"{us['eager alone'] / us['ours alone']:.1f}×"
            cells.setdefault(label, []).extend((f"{us['ours']:,.0f}", gains, alone))
        baseline = "eager and compiled" if "compiled" in report["rows"][0]["us"] else "eager"
        machine, ratios = report["machine"], (f"over {baseline}", "norm alone")
        header = ("shape", "layout", "dtype", "forward, µs", *ratios, "with backward, µs", *ratios)
        body = table(header, [(*label, *values) for label, values in cells.items()])
        fill(page, path.stem, hardware_of(machine), f"{setup_of(machine)}:\n\n{body}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", help="of the hardware")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    arguments = parser.parse_args()
    path = RESULTS / f"group_norm-{arguments.name}.json"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rows = [
        row
        for case in product(SHAPES, LAYOUTS, DTYPES)
        for row in measure(*case, device, arguments.compile)
    ]
    path.write_text(json.dumps({"format": 2, "machine": describe_machine(), "rows": rows}) + "\n")
    write_tables(PAGE)


if __name__ == "__main__":
    main()
