"""Readers of data files, atomic output, and the file format of saved fits."""
