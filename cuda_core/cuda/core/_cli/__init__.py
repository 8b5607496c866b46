"""The commands of `python -m cuda.core`."""
