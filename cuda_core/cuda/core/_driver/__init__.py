"""The driver: its entry points, its errors, and the GIL around its calls."""
