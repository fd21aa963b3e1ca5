"""Every difference between the two engines, NumPy and XLA. Importing this package loads neither."""
