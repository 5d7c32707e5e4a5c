"""The README of an export: what the model is, and how to load it."""

import json

from dvdp.common.setting_values import as_option
from dvdp.diffusion.process import Process
from dvdp.runs.checkpoints import Description

_HEAD = """\
---
library_name: dvdp-kernels
tags: [diffusion, dvdp]
---

# A DVDP model

This diffusion model uses the Dimensionality-Varying Diffusion Process (Zhang et al., CVPR 2023).
Loading it needs `pip install "dvdp-kernels[diffusers]"`.

| | |
|---|---|
{table}

## Use

`source` is {where}, or its repository's name on the Hugging Face Hub. From a shell, run
`dvdp sample SOURCE`, or fine-tune with `dvdp train DATA --out RUN --pretrained SOURCE`.

```python
import dvdp

source = {source!r}
run = dvdp.load_run(source{model})
images = run.sample(4{options})  # (N, C, H, W), from -1 to 1
```
"""
_PIPELINE = """
It is also a diffusers pipeline:

```python
from dvdp.diffusers import DVDPPipeline

pipeline = DVDPPipeline.from_pretrained(source)
images = pipeline(4{options}).images
```
"""


def model_card(description: Description, step: int, name: str, *, is_pipeline: bool) -> str:
    """`name` is that of the folder or file. Users' text appears only inside code blocks."""
    config, classes = description.config, description.classes
    process, fields = config.part(Process), description.data.get("conditioning", {})
    schedule = process.noise_schedule
    rows = {
        "image size": "{}×{}".format(*config.size),
        "diffused": ("pixels, " if description.is_pixels else "latents, ")
        + "×".join(map(str, description.shape)),
        "turning points": as_option(config.turning_points),
        "noise schedule": schedule if isinstance(schedule, str) else "a table of betas",
        "prediction": process.prediction,
        "default sampler": f"`{config.sampler}`, {config.sample_steps} steps",
        "weights": f"the moving average at step {step:,}",
    }
    ours = [f"labels={classes[0]!r}"] if classes else []
    theirs = [f"class_{option}" for option in ours]
    for argument, field in fields.items():
        ours.append('prompt="a photo"' if field["is_caption"] else f"{argument}={argument}")
    if fields:
        theirs.append(f"conditioning=dict({', '.join(f'{name}={name}' for name in fields)})")
    card = _HEAD.format(
        table="\n".join(f"| {key} | {value} |" for key, value in rows.items()),
        where="this folder" if is_pipeline else "this file",
        source=name,
        model=", model=your_network" if description.network["kind"] == "custom" else "",
        options="".join(f", {option}" for option in ours),
    )
    if is_pipeline:
        card += _PIPELINE.format(options="".join(f", {option}" for option in theirs))
    shapes = {argument: field["shape"] for argument, field in fields.items()}
    for title, value in (("Classes", classes), ("Conditioning, by its shape per image", shapes)):
        if value:
            card += f"\n## {title}\n\n```json\n{json.dumps(value, ensure_ascii=False)}\n```\n"
    return card.encode(errors="backslashreplace").decode()
