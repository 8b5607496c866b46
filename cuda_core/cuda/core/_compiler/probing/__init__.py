"""Making the compiler tell its kernels' parameter types."""
