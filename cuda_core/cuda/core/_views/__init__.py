"""Typed, strided views of memory, and copies between them."""
