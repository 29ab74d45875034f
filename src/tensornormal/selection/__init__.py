"""Choose the rank of a low-rank mean."""
