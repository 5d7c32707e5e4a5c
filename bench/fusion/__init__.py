"""The parts of bench/fuse.py."""
