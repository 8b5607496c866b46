"""Sharing memory with other processes."""
