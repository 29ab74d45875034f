"""The public functions and results: check input, strip labels, call down, put labels back."""
