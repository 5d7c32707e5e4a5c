"""The process, its loss and its solvers. It knows no particular network."""
