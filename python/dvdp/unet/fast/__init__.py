"""All that fuses across layers, freezes weights or replays graphs."""
