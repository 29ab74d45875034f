"""Read one file for each sample, and stack the files along a new axis."""
