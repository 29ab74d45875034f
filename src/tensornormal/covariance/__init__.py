"""The covariance interface, the Kronecker product, and its density."""
