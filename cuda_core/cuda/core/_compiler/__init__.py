"""Program, Linker and their options."""
