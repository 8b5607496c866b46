"""Compiled code: its images, its kernels, and what is known of their parameters."""
