"""Buffers and the resources that allocate them."""
