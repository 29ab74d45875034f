"""Validate the user's arrays, align their labels, and stack their observations."""
