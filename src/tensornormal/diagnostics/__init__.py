"""Model checks, their calibration by simulation, and outlier detection."""
