"""Stores of compiled code, and the default cache that every compile uses."""
