"""Tests the advice of `dvdp plan` against other turning points, at equal numbers of operations.

python bench/planning_sweep.py DATA --out FILE.json

It samples Gaussian images that have the data's power in each band, with their exact denoiser, in
closed form. bench/experiments.py tests the advice with trained networks.
"""

import argparse
import json
from itertools import combinations
from pathlib import Path

import numpy as np

import dvdp
from common.doc_tables import table
from dvdp.diffusion.schedule import COARSE, DETAIL
from dvdp.diffusion.solvers import Transition
from dvdp.planning.advice import plan
from dvdp.planning.costs import count_operations
from dvdp.runs.new_networks import new_network

# Every candidate gets the operations of this many steps of plain DDPM.
SAMPLING_STEPS = 20
OTHERS = [(), (100, 200), (300, 600), (600, 800)]


def sampled_power(process, moves, level, power):
    """The mean square that `moves` leave in one band, which is all they act on: they are linear."""
    schedule = process.schedule
    covariance = np.diag([1.0, 0.0])  # of the state and the solver's history
    for move in moves:
        if move.stage > level:
            continue
        band = DETAIL if move.stage == level else COARSE
        if isinstance(move, Transition):
            grown = move.noise_std**2 if band == DETAIL else move.gain**2 * covariance[0, 0]
            covariance = np.diag([grown, 0.0])
            continue
        signal, noise, norm = (
            table[move.stage, move.t, band]
            for table in (schedule.signal, schedule.noise, schedule.norm)
        )
        estimate = norm * signal**2 * power / (signal**2 * power + noise**2)
        history = move.history_gain[band] if move.history_gain else 0
        step = np.array(
            [[move.x_gain[band] + move.signal_gain[band] * estimate, history], [estimate, 0]]
        )
        covariance = step @ covariance @ step.T
        covariance[0, 0] += move.noise_gain[band] ** 2 if move.noise_gain else 0
    return covariance[0, 0]


def gaussian_error(process, sampler, steps, bands):
    """KL divergence from the data to the samples, in nats per image."""
    moves = process.plan(sampler, steps, clip=False)
    total = 0.0
    for level, band in enumerate(bands):
        ratio = band["power"] / sampled_power(process, moves, level, band["power"])
        total += band["values"] * (ratio - 1 - np.log(ratio)) / 2
    return total


def fair_steps(process, costs):
    """The most sampling steps that fit the budget."""
    shares = np.array(costs.sampling) / costs.sampling[0]
    per_step = np.diff(process.schedule.bounds) @ shares[: process.stages] / 1000
    steps = min(1000, int(SAMPLING_STEPS / per_step) + 2)

    def cost(steps):
        return sum(shares[m.stage] for m in process.plan("ddim", steps) if hasattr(m, "s"))

    while cost(steps) > SAMPLING_STEPS:
        steps -= 1
    return steps


def gaussian_sweep(advice, costs):
    recommended, most = tuple(advice["recommended"]), len(advice["bands"]) - 1
    grid = [p for k in range(most + 1) for p in combinations(range(50, 1000, 50), k)]
    samplers = ("dpm++sde", "ddim*")
    errors = {sampler: {} for sampler in samplers}
    steps = {}
    for points in dict.fromkeys([*grid, recommended]):
        process = dvdp.Process(points)
        steps[points] = fair_steps(process, costs)
        for sampler in samplers:
            errors[sampler][points] = gaussian_error(
                process, sampler, steps[points], advice["bands"]
            )
    rows = []
    for sampler, found in errors.items():
        ranked = sorted(found, key=found.get)
        for points in dict.fromkeys([recommended, *OTHERS, ranked[0]]):
            if points in found:
                row = {"sampler": sampler, "turning_points": points, "steps": steps[points]}
                place = {"rank": ranked.index(points) + 1, "of": len(ranked)}
                rows.append(row | {"nats": found[points]} | place)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    advice = plan(options.data, measure=False)
    network = new_network(dvdp.TrainConfig.from_preset(), advice["shape"][0])
    rows = gaussian_sweep(advice, count_operations(network, advice["shape"], len(advice["bands"])))
    results = {"data": Path(options.data).name, "recommended": advice["recommended"]}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(results | {"gaussian": rows}, indent=1) + "\n")
    print(table(list(rows[0]), [row.values() for row in rows]))


if __name__ == "__main__":
    main()
