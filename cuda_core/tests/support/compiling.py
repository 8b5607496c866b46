"""Fixtures for the tests of compiling, of compiled code and of the caches."""

import pytest


@pytest.fixture(autouse=True)
def _ptx_may_be_newer_than_the_driver():
    import warnings

    warnings.filterwarnings("ignore", ".*driver", RuntimeWarning)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty default cache."""
    monkeypatch.setenv("CUDA_CORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(cache_folder, monkeypatch):
    """The flags of each call that reaches NVRTC."""
    from cuda.bindings import nvrtc

    calls, real = [], nvrtc.nvrtcCompileProgram

    def spy(program, count, flags):
        calls.append([flag.decode() for flag in flags])
        return real(program, count, flags)

    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", spy)
    return calls


@pytest.fixture
def pch(compiles, monkeypatch):
    from cuda.core._compiler.headers import pch

    monkeypatch.setattr(pch, "_WORTHWHILE_S", 0)
    monkeypatch.setattr(pch, "_MIN_FREE_BYTES", 0)
    pch._evict(0)
    pch._is_promising.clear()
    yield pch
    pch._evict(0)
    pch._is_promising.clear()


@pytest.fixture
def lookups(cache_folder, monkeypatch):
    """The key of each look-up that the default cache's memory could not answer, and that went to its disk."""
    from cuda.core._cache import default_cache
    from cuda.core._compiler import toolkit

    toolkit.load("nvrtc")  # Finding the compiler takes a look-up of its own.
    keys, real = [], default_cache._Folder.__getitem__
    monkeypatch.setattr(default_cache._Folder, "__getitem__", lambda folder, key: keys.append(key) or real(folder, key))
    return keys
