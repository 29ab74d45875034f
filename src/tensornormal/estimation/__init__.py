"""Maximum-likelihood estimation: initialization, structure selection and the optimizer."""
