"""Advice on turning points."""
