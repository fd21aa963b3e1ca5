"""Interior-point algorithms: one method, on a Gram matrix or on the columns of linear data."""
