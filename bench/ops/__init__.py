"""The op benchmark's cases and baselines."""
