"""The HTML report, its plots, and the progress display."""
