"""A repeated compile is served from memory. test_default_cache.py covers edited headers for both levels."""

import dataclasses
import io
from pathlib import Path

import pytest

from compiler.samples import SCALE, STORE, TEMPLATE, program
from cuda.core import Program, ProgramOptions

pytestmark = pytest.mark.extension


def test_a_repeat_is_a_new_object_with_all_that_the_first_had(lookups, tmp_path):
    seen, codes = [], []
    for _ in range(2):
        logs = io.StringIO()
        source = f"{TEMPLATE}{SCALE}__global__ void k() {{ int idle; }}"
        codes.append(program(source, name="n", include_path=[tmp_path]).compile("cubin", ["fill<int>"], logs))
        seen.append((codes[-1].__getstate__(), logs.getvalue()))
    assert len(lookups) == 1
    assert codes[0] is not codes[1]
    assert seen[0] == seen[1]
    assert "idle" in seen[1][1]


@pytest.mark.parametrize("is_slotted", [False, True])
def test_options_that_are_changed_in_place_count(is_slotted, cache_folder):
    kind = dataclasses.make_dataclass("Mine", [], bases=(ProgramOptions,), slots=True) if is_slotted else ProgramOptions
    options = kind(arch="sm_90", define_macro=["VALUE=1"])
    same = Program(STORE, options=options)
    first = same.compile().code
    options.define_macro[0] = "VALUE=2"
    assert first != same.compile().code == program(STORE, define_macro="VALUE=2", no_cache=True).compile().code


def test_values_that_are_equal_but_spelt_differently_are_told_apart(cache_folder):
    size = "#define TEXT(x) #x\n#define SPELL(x) TEXT(x)\n#define VALUE sizeof(SPELL(N))\n"
    codes = [program(size + STORE, define_macro=("N", number)).compile().code for number in (1, 1.0)]
    assert codes[0] != codes[1]
    with pytest.raises(RuntimeError, match="define_macro"):
        program(size + STORE, define_macro=("N", True)).compile()


def test_a_header_that_appears_later_is_seen(compiles, tmp_path):
    source = f"#if __has_include(<v.h>)\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n{STORE}"
    before = [program(source, include_path=tmp_path).compile().code for _ in range(2)]
    Path(tmp_path, "v.h").touch()
    assert before[0] == before[1] != program(source, include_path=tmp_path).compile().code
    assert len(compiles) == 2


def test_turning_the_cache_off_takes_effect_at_once(compiles, monkeypatch):
    program(SCALE).compile()
    monkeypatch.setenv("CUDA_CORE_CACHE", "0")
    for _ in range(2):
        program(SCALE).compile()
    assert len(compiles) == 3


def test_a_new_folder_or_limit_for_the_cache_takes_effect_at_once(monkeypatch, tmp_path):
    program(SCALE).compile()
    monkeypatch.setenv("CUDA_CORE_CACHE_DIR", str(folder := tmp_path / "moved"))
    program(SCALE).compile()
    assert any(path.is_file() for path in folder.rglob("*"))
    monkeypatch.setenv("CUDA_CORE_CACHE_MAX_BYTES", "many")
    with pytest.raises(ValueError, match="CUDA_CORE_CACHE_MAX_BYTES"):
        program(SCALE).compile()


def test_a_mock_environment_is_obeyed(compiles, monkeypatch):
    program(SCALE).compile()
    monkeypatch.setattr("os.environ", {"CUDA_CORE_CACHE": "0"})
    program(SCALE).compile()
    assert len(compiles) == 2


def test_the_handle_shows_a_compile_that_the_cache_served(lookups):
    from cuda.bindings import nvrtc

    from cuda.core._code import images

    code = program(SCALE).compile()
    again = program(SCALE)
    again.compile()
    assert len(lookups) == 1
    nvrtc.nvrtcGetCUBIN(again.handle, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(again.handle)[1]))
    assert images.section_contents(cubin) == images.added_section(code.code, b".cuda_core.types")[1]


def test_line_information_names_the_folder_of_each_compile(cache_folder, tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert str(tmp_path / name).encode() in program(SCALE, lineinfo=True).compile().code


@pytest.mark.fake
def test_the_default_architecture_is_that_of_the_device_at_construction(lookups, device):
    codes = [Program(SCALE).compile().code for _ in range(2)]
    assert len(lookups) == 1
    assert codes == [program(SCALE, arch=f"sm_{device.arch}").compile().code] * 2


def test_large_entries_push_the_least_recently_used_out_of_memory(lookups):
    from cuda.core._cache import default_cache

    for key in (b"a", b"b", b"c"):
        default_cache.put(key, None, bytes(20 << 20))
    default_cache.get(b"a")
    default_cache.put(b"d", None, bytes(20 << 20))
    assert all(default_cache.get(key) for key in (b"a", b"c", b"d", b"b"))
    assert lookups == [b"b"]
