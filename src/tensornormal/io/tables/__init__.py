"""Long and wide tables. Each reader yields Arrow columns, which are pivoted to an array."""
