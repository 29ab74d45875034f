"""One class for each structure of a covariance factor."""
