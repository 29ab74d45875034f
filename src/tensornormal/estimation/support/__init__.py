"""Find null directions, and detect collapsed variances."""
