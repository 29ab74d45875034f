"""Records of fits, diagnostics and rank selections, which the public classes wrap."""
