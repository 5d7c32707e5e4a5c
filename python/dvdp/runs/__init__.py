"""Stored runs: their format, their networks, and sampling from them."""
