"""The driver: its entry points, its errors, and the C++ boxes that own its handles."""
