"""A private path of NVIDIA's package that other libraries import. Nothing in this package uses it."""
