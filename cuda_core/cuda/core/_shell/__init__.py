"""The commands of `python -m cuda.core`, and the text that they share with notebooks."""
