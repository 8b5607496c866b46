"""nvshmem4py imports this module, and uses nothing in it."""
