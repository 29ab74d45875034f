"""Condition a residual on its observed cells, exactly if that is within the cost limit."""
