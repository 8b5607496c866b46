"""Pure-Python support that every layer may use."""
