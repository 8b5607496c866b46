"""Options, headers, caches, the compilers and linker, and what they make: code, kernels and signatures."""
