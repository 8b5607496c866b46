import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from compiler.samples import SCALE, STORE, program, stored_value

pytestmark = pytest.mark.toolkit(12, 8)
HEADERS = '// An edit.\n#include <cuda_fp16.h>\n#include "base.h"\n'


def edit(number, base=100, logs=None, **options):
    source = f"{chr(10) * number}{HEADERS}#define VALUE BASE + {number}\n{STORE}__global__ void k() {{ int idle; }}"
    return program(source, **{"headers": {"base.h": f"#define BASE {base}"}, **options}).compile("ptx", logs=logs)


def steps(compiles):
    return [next((f[2:].split("-")[0] for f in flags if "-pch=" in f), "plain") for flags in compiles]


@pytest.mark.extension
def test_edits_use_a_precompiled_header_and_give_the_same_code_and_log(pch, compiles):
    logs, plain_logs = io.StringIO(), io.StringIO()
    assert [stored_value(edit(n, lineinfo=True)) for n in (1, 2, 3)] == [101, 102, 103]
    assert edit(4, logs=logs, lineinfo=True).code == edit(4, logs=plain_logs, lineinfo=True, no_cache=True).code
    assert logs.getvalue() == plain_logs.getvalue()
    assert steps(compiles) == ["plain", "create", "use", "use", "plain"]
    (descriptor,) = pch._files.values()
    assert os.fstat(descriptor).st_nlink == 0 or not os.path.exists(os.readlink(f"/proc/self/fd/{descriptor}"))


@pytest.mark.extension
def test_an_edited_header_is_not_taken_from_the_precompiled_one(pch, compiles, tmp_path):
    assert [stored_value(edit(n, base)) for n, base in [(1, 100), (2, 100), (3, 200)]] == [101, 102, 203]
    for number, base in [(1, 300), (2, 300), (3, 400)]:
        (tmp_path / "base.h").write_text(f"#define BASE {base}")
        assert stored_value(edit(number, headers=None, include_path=tmp_path)) == base + number
    assert steps(compiles) == ["plain", "create", "plain"] * 2


@pytest.mark.extension
def test_a_header_that_reads_the_programs_name_is_not_precompiled(pch):
    headers = {"base.h": "enum { BASE = sizeof(__BASE_FILE__) };"}
    assert [stored_value(edit(0, headers=headers, name=name)) for name in ("a", "ab", "abc")] == [2, 3, 4]


@pytest.mark.extension
def test_an_error_keeps_its_line_and_the_precompiled_header(pch, compiles):
    for body in ("", "// again"):
        program(f"#include <cuda_fp16.h>\n{body}\n{SCALE}").compile()
    with pytest.raises(Exception, match=r"default_program\(3\): error"):
        program("#include <cuda_fp16.h>\n\n__global__ void k() { oops; }").compile()
    assert steps(compiles) == ["plain", "create", "use"]


@pytest.mark.extension
def test_a_lost_precompiled_header_costs_one_compile(pch, compiles):
    edit(1), edit(2)
    (descriptor,) = pch._files.values()
    with open(os.devnull) as empty:
        os.dup2(empty.fileno(), descriptor)
    assert stored_value(edit(3)) == 103
    assert steps(compiles) == ["plain", "create", "use", "plain"]


@pytest.mark.extension
def test_the_number_of_files_is_bounded(pch, monkeypatch):
    monkeypatch.setattr(pch, "_MOST_FILES", 1)
    for base in (100, 200):
        assert [stored_value(edit(n, base)) for n in (1, 2)] == [base + 1, base + 2]
        assert len(pch._files) == 1


@pytest.mark.extension
def test_worker_threads_use_none_so_that_they_run_in_parallel(pch, compiles):
    with ThreadPoolExecutor(1) as pool:
        assert [stored_value(code) for code in pool.map(edit, (1, 2))] == [101, 102]
    assert steps(compiles) == ["plain", "plain"]


def both_ways(source, **options):
    """The code and the log of a compile, once it has been seen to equal one without any cache."""
    results = []
    for no_cache in (None, True):
        logs = io.StringIO()
        results.append((program(source, no_cache=no_cache, **options).compile("ptx", logs=logs).code, logs.getvalue()))
    assert results[0] == results[1]
    return results[0]


PACKED = "#pragma pack(push, 1)\nstruct Packed { char a; int b; };\n#pragma pack(pop)\n"


@pytest.mark.extension
@pytest.mark.parametrize(
    ("top", "own", "options", "uses"),
    [
        ('#include <cuComplex.h>\n#include "own.h"', PACKED, {}, 2),
        ('#include <cuComplex.h>\n#include "own.h"', "#warning mine\n", {}, 2),
        ('#include <cuComplex.h>\n#include "own.h"', "__device__ inline void f() { int idle; }", {}, 2),
        ('#include "own.h"\n#include <cuComplex.h>', PACKED, {}, 0),
        ('#include "own.h"', "#pragma once\n#define SETTING 1\n#include <cuComplex.h>", {}, 2),
        ("#include <cuComplex.h>", PACKED, {"pre_include": "own.h"}, 0),
        ("#include <cuComplex.h>\n#include <cuda_fp16.h>", PACKED, {"include_path": "shadow"}, 2),
        ("#define A 1\n#define A 2\n#include <cuComplex.h>", "", {}, 0),
        ("#warning early\n#include <cuComplex.h>", "", {}, 0),
        ("#pragma pack(push, 1)\n#include <cuComplex.h>\n#pragma pack(pop)\n#include <cmath>", "", {}, 0),
        ("#define SETTING 1\n#include <cuComplex.h>", "", {}, 2),
    ],
)
def test_the_users_own_code_is_never_precompiled(top, own, options, uses, pch, compiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shadow").mkdir()
    for name in ("own.h", "shadow/cuda_fp16.h"):
        (tmp_path / name).write_text(own)
    for number in range(4):
        body = f"struct Later {{ char a; int b; }};\n#define VALUE sizeof(Later) + {number}\n{STORE}"
        both_ways(f"{top}\n{body}", **options)
    assert steps(compiles).count("use") >= uses


@pytest.mark.extension
def test_an_installation_in_the_include_path_is_precompiled_with_its_last_pragma(pch, compiles, tmp_path):
    (tmp_path / "cuda_runtime_api.h").touch()
    (tmp_path / "packed.h").write_text(PACKED)
    for number in range(3):
        body = f"struct Later {{ char a; int b; }};\n#define VALUE sizeof(Later) + {number}\n{STORE}"
        both_ways(f"#include <packed.h>\n{body}", include_path=tmp_path)
    assert steps(compiles).count("use") == 1


@pytest.mark.extension
def test_a_warning_cites_the_line_that_a_macro_has_now(pch):
    for number in range(3):
        log = both_ways("\n" * number + "#define A 1\n#include <cuComplex.h>\n#define A 2\n")[1]
        assert f"declared at line {number + 1}" in log


@pytest.mark.extension
def test_editing_a_header_below_the_toolkits_keeps_the_precompiled_one(pch, compiles):
    for number in (1, 2, 3):
        headers = {"own.h": f"enum {{ VALUE = {number} }};"}
        code = program(f'#include <cuComplex.h>\n#include "own.h"\n{STORE}', headers=headers).compile("ptx")
        assert stored_value(code) == number
    assert steps(compiles) == ["plain", "create", "use"]


def test_an_explicit_precompiled_header_is_made_and_used(tmp_path):
    (tmp_path / "v.h").write_text("#define VALUE 6\n")
    source, path, logs = f"#include <v.h>\n{STORE}", str(tmp_path / "v.pch"), io.StringIO()
    maker = program(source, include_path=str(tmp_path), create_pch=path)
    assert maker.pch_status is None
    maker.compile("ptx")
    assert maker.pch_status == "created"
    user = program(source, include_path=str(tmp_path), use_pch=path)
    assert stored_value(user.compile("ptx", logs=logs)) == 6
    assert "using precompiled header" in logs.getvalue()
    assert user.pch_status is None


def test_a_heap_that_is_too_small_grows(tmp_path):
    from cuda.bindings import nvrtc

    (tmp_path / "v.h").write_text("#define VALUE 6\n")
    size = nvrtc.nvrtcGetPCHHeapSize()[1]
    nvrtc.nvrtcSetPCHHeapSize(65536)
    try:
        maker = program(f"#include <v.h>\n{STORE}", include_path=str(tmp_path), create_pch=str(tmp_path / "v.pch"))
        maker.compile("ptx")
    finally:
        nvrtc.nvrtcSetPCHHeapSize(size)
    assert maker.pch_status == "created"
