"""The moves that `Process.plan` returns, for a sampling loop of your own."""

from dvdp.diffusion.solvers import SAMPLERS, Move, Step, Transition

__all__ = ["SAMPLERS", "Move", "Step", "Transition"]
