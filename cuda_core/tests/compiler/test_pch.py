import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from compiler.samples import SCALE, STORE, program, stored_value

HEADERS = '// An edit.\n#include <cuda_fp16.h>\n#include "base.h"\n'


@pytest.fixture
def pch(compiles, monkeypatch):
    from cuda.core._compiler import pch

    monkeypatch.setattr(pch, "_WORTHWHILE_S", 0)
    monkeypatch.setattr(pch, "_MIN_FREE_BYTES", 0)
    yield pch
    pch._evict(0)
    pch._is_promising.clear()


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
