"""What a GPU would do for one preset. Counting needs a process without Triton's interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_counts_hold():
    pytest.importorskip("triton")
    script = Path(__file__).parents[2] / "bench" / "counts.py"
    output = subprocess.check_output([sys.executable, script, "--json", "--presets", "cifar32"])
    step, guided, training, network, compilations, in_place, _, early = (
        [int(part.partition("%")[0]) for part in text.split(" / ")]
        for text in json.loads(output).values()
    )
    assert step[:2] == guided[:2] == [1, 1]
    assert training[:2] == [1, 4]  # the images, the learning rate, and the two results
    # 22 blocks of two norms and two convolutions, and 6 attentions of four launches, at least.
    assert 22 * 4 + 6 * 4 < network[0] <= 153
    assert network[1] < network[0] / 2
    assert compilations[1] <= 85 / 4  # of version 0.4.0's
    assert in_place[0] < 10
    assert early[0] > 60
