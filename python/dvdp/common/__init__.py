"""Settings and plumbing that every other package may use."""
