"""nvcc, for C++ that has host code in it."""
