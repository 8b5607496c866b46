"""The compilers and linkers, each behind the interface in `backend`."""
