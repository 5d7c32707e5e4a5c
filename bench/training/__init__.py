"""The experiments on quality at equal time."""
