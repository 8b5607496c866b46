import os

import pytest

from compiler.samples import ARCH, SCALE, STORE, program, stored_value
from cuda.core import ObjectCode, ProgramOptions
from cuda.core.utils import FileStreamProgramCache, InMemoryProgramCache, make_program_cache_key
from support import start_script


@pytest.fixture(params=["memory", "files"])
def make(request, tmp_path):
    if request.param == "memory":
        return InMemoryProgramCache
    return lambda **options: FileStreamProgramCache(tmp_path / "store", **options)


def key(**changes):
    options = ProgramOptions(**{"arch": ARCH, **changes.pop("options", {})})
    return make_program_cache_key(
        **{"code": SCALE, "code_type": "c++", "target_type": "cubin", **changes}, options=options
    )


def test_a_cache_maps_keys_to_bytes(make, tmp_path):
    (tmp_path / "k.cubin").write_bytes(b"file")
    with make() as cache:
        cache.update({"a": bytearray(b"1"), b"b": memoryview(b"2")})
        cache.update([("c", ObjectCode.from_cubin(str(tmp_path / "k.cubin")))])
        assert (cache[b"a"], cache["b"], cache.get("c"), cache.get("d", b"-"), len(cache)) == (
            b"1",
            b"2",
            b"file",
            b"-",
            3,
        )
        del cache["a"]
        for operation in (cache.__getitem__, cache.__delitem__):
            with pytest.raises(KeyError):
                operation("a")
        cache.clear()
        assert len(cache) == 0


def test_bad_keys_values_and_limits_are_refused(make):
    with pytest.raises(TypeError, match="int"):
        make()[5] = b""
    with pytest.raises(TypeError, match="str"):
        make()["a"] = "text"
    with pytest.raises(ValueError, match="max_size_bytes"):
        make(max_size_bytes=0)


@pytest.mark.extension
def test_the_least_recently_used_entry_goes_first(make):
    cache = make(max_size_bytes=1000)
    cache.update((str(n), bytes(10)) for n in range(100))
    for n in range(100, 150):
        assert cache["0"]
        cache[str(n)] = bytes(10)
    assert [n for n in range(150) if cache.get(str(n))] == [0, *range(51, 150)]


@pytest.mark.extension
def test_replacing_and_oversized_entries_evict_nothing_else(make):
    cache = make(max_size_bytes=1000)
    cache.update((str(n), bytes(10)) for n in range(100))
    for _ in range(5):
        cache["99"] = bytes(10)
    cache["huge"] = bytes(1001)
    assert (len(cache), cache.get("huge")) == (100, None)


@pytest.mark.extension
def test_filling_a_folder_does_not_list_it_at_every_write(tmp_path, monkeypatch):
    cache, listings, walk = FileStreamProgramCache(tmp_path, max_size_bytes=2000), [], os.walk
    monkeypatch.setattr(os, "walk", lambda root: listings.append(root) or walk(root))
    cache.update((str(n), bytes(10)) for n in range(400))
    assert len(listings) < 25
    assert len(cache) == 200


def test_readers_never_see_half_of_a_write(tmp_path):
    script = """
        import sys
        from cuda.core.utils import FileStreamProgramCache
        cache = FileStreamProgramCache(sys.argv[1], max_size_bytes=500_000)
        for n in range(60):
            cache[str(n % 4)] = sys.argv[2].encode() * 200_000
            data = cache.get(str(n % 3))
            assert data is None or data == data[:1] * 200_000
    """
    children = [start_script(script, str(tmp_path), letter) for letter in "abc"]
    assert [(child.communicate()[1], child.returncode) for child in children] == [("", 0)] * 3


def test_compile_fills_and_reads_a_given_cache(make):
    cache = make()
    code = program(SCALE).compile("cubin", cache=cache)
    assert cache[key()] == code.code
    cache[key()] = b"planted"
    assert program(SCALE).compile("cubin", cache=cache).code == b"planted"


@pytest.mark.extension
def test_a_given_cache_keeps_types_and_notices_local_headers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = InMemoryProgramCache()
    for number in (1, 2, 2):
        (tmp_path / "v.h").write_text(f"#define VALUE {number}\n")
        code = program(f'#include "v.h"\n{STORE}').compile("ptx", cache=cache)
        assert (stored_value(code), str(code._signature("store", (8,)))) == (number, "store(int*)")


def test_keys_differ_where_the_compile_does():
    keys = [
        key(),
        key(code=SCALE + " "),
        key(target_type="ptx"),
        key(code_type="ptx"),
        key(options={"arch": "sm_80"}),
        key(options={"name": "other"}),
        key(options={"ftz": True}),
        key(name_expressions=["a", "b"]),
        key(name_expressions=["a", b"b"]),
        key(extra_digest=b""),
    ]
    assert len(set(keys)) == len(keys)
    assert key(name_expressions=["b", "a"]) in keys


@pytest.mark.parametrize("options", [{"include_path": "a"}, {"pre_include": "a.h"}, {"pch": True}, {"name": "a/k.cu"}])
def test_options_that_read_files_need_a_digest(options):
    with pytest.raises(ValueError, match="extra_digest"):
        key(options=options)
    assert key(options=options, extra_digest=b"1") != key(options=options, extra_digest=b"2")


def test_what_a_hit_would_lose_is_refused():
    with pytest.raises(ValueError, match="time"):
        key(options={"time": "t.csv"}, extra_digest=b"")
    with pytest.raises(ValueError, match="name_expressions"):
        program(SCALE).compile("cubin", ["scale"], cache=InMemoryProgramCache())


@pytest.mark.extension
@pytest.mark.parametrize("word", ["__TIME__", "__DATE__", "__DA\\\nTE__"])
def test_a_source_that_reads_the_clock_is_not_stored(word):
    cache = InMemoryProgramCache()
    program(f"__device__ char when[] = {word};").compile("ptx", cache=cache)
    assert len(cache) == 0
