"""Data sources: each computes a model's sufficient statistics in one pass."""
