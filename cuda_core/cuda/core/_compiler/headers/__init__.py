"""Finding, tracking, standing in for and precompiling headers."""
