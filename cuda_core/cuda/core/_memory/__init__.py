"""Buffers, and copies between them."""
