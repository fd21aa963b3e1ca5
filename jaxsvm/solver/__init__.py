"""One quadratic program, the ways to solve it, and its derivative."""
