import io
import os
from pathlib import Path

import pytest

from compiler.samples import NVVM_PROLOGUE, SCALE, STORE, TEMPLATE, nvvm_kernel, program, stored_value
from support import run_script, start_script

pytestmark = pytest.mark.extension
cache = pytest.importorskip("cuda.core._cache.default_cache")

CHILD = """
    import sys
    from cuda.core import Program
    source = 'extern "C" __global__ void store(int* out) { *out = 77; }'
    code = Program(source, options={"arch": "sm_90"}).compile()
    print(code.kernel_names, len(code.code), "cuda.bindings" in sys.modules)
"""


def value(prefix="", **options):
    return stored_value(program(prefix + STORE, **options).compile("ptx"))


def entries(folder):
    return [path for path in (folder / "programs/entries").rglob("*") if path.is_file()]


def forget_memory():
    cache._open_levels.cache_clear()


def test_a_hit_replays_the_code_the_names_the_types_and_the_warnings(compiles):
    source, results = f"{TEMPLATE}{SCALE}__global__ void k() {{ int idle; }}", []
    for _ in range(3):
        logs = io.StringIO()
        code = program(source).compile("cubin", ["fill<int>"], logs)
        results.append((code.code, code.symbol_mapping, str(code._signature("scale", (4, 8))), logs.getvalue()))
        if len(results) == 2:
            forget_memory()
    assert len(compiles) == 1
    assert results[0] == results[1] == results[2]
    assert results[0][2] == "scale(float, float*)"
    assert "idle" in results[0][3]


def test_a_new_process_hits_without_loading_the_compiler(cache_folder):
    first, second = (run_script(CHILD).stdout.split() for _ in range(2))
    assert first[:2] == second[:2]
    assert (first[2], second[2]) == ("True", "False")


def test_everything_that_affects_the_code_is_in_the_key(compiles):
    assert [value(define_macro=f"VALUE={n}") for n in (1, 2, 1)] == [1, 2, 1]
    assert [value('#include "v.h"\n', headers={"v.h": f"#define VALUE {n}"}) for n in (3, 4)] == [3, 4]
    assert [value(extra_flags=[f"-DVALUE={n}"]) for n in (5, 6)] == [5, 6]
    assert [value("#define VALUE __CUDA_ARCH__\n", arch=arch) for arch in ("sm_80", "sm_90")] == [800, 900]
    assert [value("#define VALUE sizeof(__FILE__)\n", name=name) for name in ("a", "abc")] == [2, 4]
    for name in ("fill<int>", "fill<float>"):
        assert program(TEMPLATE).compile("cubin", [name]).kernel_names == [name]
    assert len(compiles) == 12


def test_the_keys_of_nvvm_and_ptx_cover_their_options_and_extra_sources(cache_folder):
    def scale(bits):
        body = f"%y = fmul float %x, {bits}\nret float %y"
        return [("scale", f"{NVVM_PROLOGUE}define float @scale(float %x) {{\n{body}\n}}")]

    text = program(SCALE).compile("ptx").code.decode()
    for source, code_type, variants in [
        (nvvm_kernel("scale"), "nvvm", [{"extra_sources": scale(3.0)}, {"extra_sources": scale(5.0)}]),
        (nvvm_kernel("scale"), "nvvm", [{"extra_sources": scale(3.0), "ftz": ftz} for ftz in (False, True)]),
        (nvvm_kernel("__nv_exp2f"), "nvvm", [{}, {"use_libdevice": True}]),
        (text, "ptx", [{}, {"debug": True}, {"arch": "sm_90a"}]),
    ]:
        target = "ptx" if code_type == "nvvm" else "cubin"
        first, again = ([program(source, code_type, **each).compile(target).code for each in variants] for _ in "ab")
        assert first == again
        assert len(set(first)) == len(variants)


@pytest.mark.parametrize("change", [{"version": (99, 0)}, {"stamp": (1, 2)}, {"path": "/other"}])
def test_another_compiler_misses(change, compiles, monkeypatch):
    from cuda.core._compiler import toolkit

    program(SCALE).compile()
    monkeypatch.setitem(toolkit._known, "nvrtc", toolkit.load("nvrtc")._replace(**change))
    program(SCALE).compile()
    assert len(compiles) == 2


def test_a_remembered_compiler_is_dropped_when_its_file_changes(cache_folder, tmp_path, monkeypatch):
    from cuda.core._compiler import toolkit

    real, library = toolkit.load("nvrtc"), tmp_path / "libnvrtc.so"
    library.write_text("old")
    remembered = real._replace(path=str(library), stamp=toolkit._stamp(str(library)))
    cache.put(toolkit._search_key("nvrtc"), remembered)
    monkeypatch.setattr(toolkit, "_known", {})
    assert toolkit.identify("nvrtc") == remembered
    library.write_text("newer")
    monkeypatch.setattr(toolkit, "_known", {})
    assert toolkit.identify("nvrtc") == real


@pytest.mark.parametrize(
    ("prefix", "options", "is_tracked"),
    [
        ('#include "inc/v.h"\n', {}, True),
        ("#include <v.h>\n", {"include_path": "inc"}, True),
        ("#include <outer.h>\n", {"extra_flags": ["-Iinc"]}, True),
        ('#include "outer.h"\n', {"name": "inc/k.cu"}, True),
        ("", {"pre_include": "inc/outer.h"}, True),
        ("#include <m.h>\n", {"headers": {"m.h": '#include "inc/v.h"'}}, True),
        ('# /* a */ include /* b */ \\\n "inc/v.h"\n', {}, True),
        ('// Do not #include anything else.\n#include "inc/../inc/loop.h"\n', {}, True),
        ('/* include " */ #include "inc/v.h"\n', {}, True),
        ('#include "inc/<odd>.h"\n', {}, True),
        ("#include <inc/v.h>\n", {"include_path": ["", "other"]}, True),
        ("#include <v.h>\n", {"include_path": "inc "}, True),
        ("#include <v.h>\n", {"extra_flags": " -I  inc"}, True),
        ('#define NAME "inc/v.h"\n#\finclude NAME\n', {}, False),
        ('#inc??/\nlude "inc/v.h"\n', {"std": "c++14"}, False),
        ('#define NAME "inc/v.h"\n#include NAME\n', {}, False),
        ('#define THRUST_NAME "inc/v.h"\n#include THRUST_NAME\n', {}, False),
        ('#define NAME "inc/v.h"\n#/**/include NAME\n', {}, False),
    ],
)
def test_an_edited_header_recompiles(prefix, options, is_tracked, compiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inc").mkdir()
    Path("inc/outer.h").write_text('#include "v.h"\n')
    Path("inc/<odd>.h").write_text('#include "v.h"\n')
    Path("inc/loop.h").write_text('#ifndef VALUE\n#include "v.h"\n#include "../inc/loop.h"\n#endif\n')
    for number in (1, 2):
        # The size and the modification time stay the same.
        Path("inc/v.h").write_text(f"#define VALUE {number}\n")
        os.utime("inc/v.h", (1, 1))
        assert [value(prefix, **options), value(prefix, **options)] == [number, number]
    assert len(compiles) == (2 if is_tracked else 4)


def test_a_users_own_copy_of_cccl_can_be_tracked():
    from cuda.core._compiler import toolkit
    from cuda.core._compiler.headers import includes

    scan = includes.Scan({}, [folder for folder in toolkit.load("nvrtc").include_dirs if folder.endswith("cccl")], ())
    scan.follow("k.cu", "#include <cub/block/block_reduce.cuh>", (), beside_includer=True)
    if not scan.found:
        pytest.skip("this toolkit keeps CCCL among its other headers")
    assert scan.is_trackable


def test_a_header_that_has_settled_is_still_watched(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr("cuda.core._cache.dependencies._SETTLED_NS", -(10**12))
    for number in (1, 22, 333):
        (tmp_path / "v.h").write_text(f"#define VALUE {number}\n")
        assert value("#include <v.h>\n", include_path=tmp_path) == number


def test_a_new_header_that_shadows_another_recompiles(compiles, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    prefix = "#if __has_include(<lib/v.h>)\n#include <lib/v.h>\n#else\n#define VALUE 9\n#endif\n"
    assert value(prefix, include_path=[first, second]) == 9
    for number, folder in ((1, second), (2, first)):
        (folder / "lib").mkdir(parents=True)
        (folder / "lib/v.h").write_text(f"#define VALUE {number}\n")
        assert value(prefix, include_path=[first, second]) == number


def test_shadowing_a_header_that_only_the_toolkit_includes_recompiles(compiles, tmp_path):
    prefix = "#include <cuda/std/cstdint>\n#define VALUE 1\n"
    assert value(prefix, include_path=tmp_path) == 1
    (tmp_path / "nv").mkdir()
    (tmp_path / "nv/target").write_text("#error shadowed\n")
    with pytest.raises(Exception, match="shadowed"):
        value(prefix, include_path=tmp_path)


def test_an_edited_toolkit_header_is_noticed_by_the_next_process(compiles, tmp_path, monkeypatch):
    from cuda.core._cache import dependencies
    from cuda.core._compiler import toolkit

    compiler = toolkit.load("nvrtc")._replace(include_dirs=(str(tmp_path),))
    monkeypatch.setattr(toolkit, "load", lambda _: compiler)
    monkeypatch.setitem(toolkit._known, "nvrtc", compiler)
    for number in (1, 2):
        monkeypatch.setattr(dependencies, "_verified", set())
        forget_memory()
        (tmp_path / "v.h").write_text(f"#define VALUE {number}\n")
        assert [value("#include <v.h>\n"), value("#include <v.h>\n")] == [number, number]
    assert len(compiles) == 2


def test_the_same_source_in_another_folder_reads_that_folders_header(compiles, tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        Path("v.h").write_text(f"#define VALUE {number}\n")
        assert value('#include "v.h"\n') == number


@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize("how", ["working folder", "link"])
def test_each_checkout_gets_its_own_code(how, is_new_process, compiles, tmp_path, monkeypatch):
    for number in (1, 2):
        for folder in ("app", "common"):
            (tmp_path / f"{number}/{folder}").mkdir(parents=True)
        (tmp_path / f"{number}/common/lib.h").write_text('#include "config.h"\n')
        (tmp_path / f"{number}/common/config.h").write_text(f"#define VALUE {number}\n")
    for number in (1, 2, 1):
        if how == "link":
            (tmp_path / "current").unlink(missing_ok=True)
            (tmp_path / "current").symlink_to(f"{number}/app")
        monkeypatch.chdir(tmp_path if how == "link" else tmp_path / f"{number}/app")
        if is_new_process:
            forget_memory()
        prefix = f'#include "{"current/" * (how == "link")}../common/lib.h"\n'
        assert [value(prefix), value(prefix)] == [number, number]
    assert len(compiles) == 3


def test_a_link_that_becomes_a_copy_recompiles(cache_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "#pragma once\n#ifdef VALUE\n#undef VALUE\n#define VALUE 2\n#else\n#define VALUE 1\n#endif\n"
    Path("a.h").write_text(text)
    for number in (1, 2, 1):
        Path("b.h").unlink(missing_ok=True)
        Path("b.h").symlink_to("a.h") if number == 1 else Path("b.h").write_text(text)
        assert value('#include "a.h"\n#include "b.h"\n') == number


@pytest.mark.parametrize("name", ["v", "v/v.h"])
def test_a_header_that_replaces_a_folder_or_the_reverse_recompiles(name, cache_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (Path("second") / name).parent.mkdir(parents=True)
    (Path("second") / name).write_text("#define VALUE 1")
    Path("v").mkdir() if name == "v" else Path("v").touch()
    assert value(f'#include "{name}"\n', include_path="second") == 1
    Path("v").rmdir() if name == "v" else (Path("v").unlink(), Path("v").mkdir())
    Path(name).write_text("#define VALUE 2")
    assert value(f'#include "{name}"\n', include_path="second") == 2


def test_a_header_edited_during_the_compile_is_not_cached(cache_folder, tmp_path, monkeypatch):
    from cuda.bindings import nvrtc

    header, real = tmp_path / "v.h", nvrtc.nvrtcCompileProgram
    header.write_text("#define VALUE 1\n")
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "nvrtcCompileProgram", lambda *a: (header.write_text("#define VALUE 2\n"), real(*a))[1])
        assert value("#include <v.h>\n", include_path=tmp_path) == 2
    header.write_text("#define VALUE 1\n")
    assert value("#include <v.h>\n", include_path=tmp_path) == 1


@pytest.mark.parametrize("reason", ["no_cache", "variable", "clock", "clock in a macro", "side effect"])
def test_some_compiles_always_run(reason, compiles, cache_folder, tmp_path, monkeypatch):
    from cuda.core._compiler import toolkit

    toolkit.load("nvrtc")
    cache.clear()
    monkeypatch.setenv("CUDA_CORE_CACHE", "0" if reason == "variable" else "1")
    options = {"no_cache": {"no_cache": True}, "side effect": {"time": str(tmp_path / "t.csv")}}.get(reason, {})
    options |= {"define_macro": "NOW=__TIME__"} if reason == "clock in a macro" else {}
    for _ in range(2):
        program(SCALE + "__device__ char now[] = __TIME__;" * (reason == "clock"), **options).compile()
    assert sum("-arch=sm_90" in flags for flags in compiles) == 2  # A run that only asks for types has another.
    assert entries(cache_folder) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data.replace(b" 1234;", b" 4321;"),
        lambda data: data[:8] + b"\x63" + data[9:],
    ],
)
def test_a_corrupt_entry_costs_one_compile(damage, compiles, cache_folder):
    value(define_macro="VALUE=1234")
    for path in entries(cache_folder):
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        forget_memory()
        assert value(define_macro="VALUE=1234") == 1234
    assert len(compiles) == 2


def test_entries_that_trade_places_are_not_served(cache_folder):
    cache.put(b"a", 1, b"one")
    cache.put(b"b", 2, b"two")
    first, second = entries(cache_folder)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    forget_memory()
    assert (cache.get(b"a"), cache.get(b"b")) == (None, None)


def test_entries_of_format_1_are_misses_because_they_may_hold_wrong_code():
    assert cache.decode(b"golden", (Path(__file__).parent / "fixtures/entry-1.bin").read_bytes()) is None


def test_the_keys_of_users_own_caches_are_those_of_the_first_release():
    assert (
        cache.make_key("user", [1, None], b"x").hex()
        == "0fe2c704087a18e210cddace60ef5d3c88c003a08382ce5fa376ea3bd5d32a13"
    )


def test_an_unusable_folder_costs_no_error(compiles, cache_folder):
    cache_folder.write_text("a file is in the way")
    assert [value(define_macro="VALUE=1"), value(define_macro="VALUE=1")] == [1, 1]
    assert len(compiles) == 1


def test_a_full_disk_costs_no_error_and_leaves_nothing(cache_folder):
    script = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    script += "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))\nif True:" + CHILD
    assert run_script(script, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout.startswith("['store']")
    assert [path for path in (cache_folder / "programs").rglob("*") if path.is_file()] == []


def test_the_cache_is_private_and_a_shared_folder_is_not_trusted(compiles, cache_folder):
    program(SCALE).compile()
    assert (cache_folder / "programs").stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in entries(cache_folder)} == {0o600}
    (cache_folder / "programs").chmod(0o777)
    forget_memory()
    program(SCALE).compile()
    assert len(compiles) == 2


def test_the_cache_stays_within_its_size(cache_folder, monkeypatch):
    monkeypatch.setenv("CUDA_CORE_CACHE_MAX_BYTES", "3000")
    for number in range(1, 9):
        assert value(define_macro=f"VALUE={number}") == number
        assert 0 < sum(path.stat().st_size for path in entries(cache_folder)) <= 3000
    assert cache.usage()[0] == len(entries(cache_folder)) < 8


def test_racing_processes_leave_whole_entries(cache_folder):
    children = [start_script(CHILD) for _ in range(4)]
    results = {tuple(child.communicate()[0].split()[:2]) for child in children}
    assert [child.returncode for child in children] == [0] * 4
    *result, compiled = run_script(CHILD).stdout.split()
    assert (results, compiled) == ({tuple(result)}, "False")


def test_a_writer_killed_halfway_leaves_no_entry(cache_folder):
    script = "import os\nos.replace = lambda *_: os.kill(os.getpid(), 9)\nif True:" + CHILD
    assert run_script(script, check=False).returncode == -9
    assert entries(cache_folder) == []
    assert run_script(CHILD).stdout.startswith("['store']")


def test_an_entry_of_format_2_is_read_whole():
    record = {"log": "a warning", "types": "", "lowered": {"f<int>": "_Z1fIiEvv"}}
    record |= {"headers": [["v.h", [1, 2, 3, 4], "0123"], ["w.h", [], None]], "toolkit_headers": []}
    assert cache.decode(b"golden", (Path(__file__).parent / "fixtures/entry-2.bin").read_bytes()) == (record, b"code")


def test_a_write_beside_many_entries_looks_at_few_of_them(tmp_path, monkeypatch):
    from cuda.core._cache import default_cache

    monkeypatch.setenv("CUDA_CORE_CACHE_DIR", str(tmp_path))
    default_cache.put(b"first", {})
    for number in range(4000):
        path = tmp_path / f"programs/entries/{number % 256:02x}/{number:062x}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(100))
    (tmp_path / "programs/tally-1").unlink()
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *given, **named: looks.append(given) or stat(*given, **named))
    for most in (600, 20):  # Without a tally it takes a sample. A later process finds the tally.
        default_cache._open_levels.cache_clear()
        looks.clear()
        default_cache.put(bytes(most), {})
        assert len(looks) < most
