"""A package for each family of ops, whose `__init__` is its interface."""
