from support.compiling import _ptx_may_be_newer_than_the_driver, cache_folder, compiles, lookups, pch  # noqa: F401
