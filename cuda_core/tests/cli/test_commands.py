"""`python -m cuda.core`."""

import re

import pytest

from cuda.core import ObjectCode
from support import run_script

SOURCE = """
template <class T> __global__ void scale(T* x, T a) { x[threadIdx.x] *= a; }
extern "C" __global__ void stage(float* x, int n) {
    __shared__ float tile[512];
    int unused;
    tile[threadIdx.x] = x[n];
    __syncthreads();
    x[0] = tile[n];
}
"""
pytestmark = pytest.mark.extension


def in_child(*arguments, **options):
    code = "import runpy; runpy.run_module('cuda.core', run_name='__main__')"
    result = run_script(code, *arguments, check=False, **options)
    assert "Traceback" not in result.stdout + result.stderr
    return result.returncode, result.stdout, result.stderr


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    from cuda.core._cli.commands import main

    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cu").write_text(SOURCE)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", ["", "info", "compile", "cache"])
def test_every_command_has_help(command, name):
    status, out, _ = command(f"{name} --help")
    assert (status, out.startswith(f"usage: python -m cuda.core {name}")) == (0, True)


@pytest.mark.parametrize("line", ["", "frobnicate", "compile", "cache burn", "compile k.cu --unknown"])
def test_a_wrong_command_line_shows_the_usage(command, line):
    status, _, err = command(line)
    assert (status, err.startswith("usage:")) == (2, True)


def test_info_reports_a_working_machine(device):
    status, out, _ = in_child("info")
    assert status == 0, out
    for fact in (device.name, device.uuid, f"sm_{device.arch}", "libnvrtc", "compiled and loaded", "No problems"):
        assert fact in out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"driver": "none"}, "No NVIDIA driver"),
        ({"device_count": 0}, "GPU|device"),
        ({"driver_version": 12020}, r"12\.4"),
    ],
)
def test_info_names_the_problem_and_still_reports_the_rest(options, cause):
    status, out, _ = in_child("info", **options)
    assert status == 1
    assert re.search(f"^Problem: .*({cause})", out, re.M)
    assert "libnvrtc" in out


def test_compile_reports_kernels_and_warnings(command):
    status, out, err = command("compile k.cu --arch sm_90 -k scale<double>")
    assert status == 0
    assert re.search(r"^scale<double>\(double\*, double\)\n  Registers +\d+\n  Static shared memory +0 B", out, re.M)
    assert re.search(r"^stage\(float\*, int\)\n  Registers +\d+\n  Static shared memory +2 KiB", out, re.M)
    assert "k.cu(5): warning" in err
    assert "ptxas" not in err


@pytest.mark.filterwarnings("ignore:PTX from NVRTC")
def test_a_virtual_architecture_gives_ptx(command):
    status, out, _ = command("compile k.cu --arch compute_90")
    assert (status, "of ptx for compute_90" in out, "stage(float*, int)" in out) == (0, True, True)


@pytest.mark.filterwarnings("ignore:PTX from NVRTC")
def test_compiled_ptx_compiles_on_to_a_cubin(command):
    assert command("compile k.cu --arch sm_90 -Dstage=renamed -o k.ptx")[0] == 0
    assert command("compile k.ptx --arch sm_90 -o k.cubin")[0] == 0
    assert ObjectCode.from_cubin("k.cubin").kernel_names == ["renamed"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.cu", "absent.cu: No such file"),
        (".", "Is a directory"),
        ("k.cu -Dtile=", r"k\.cu\(\d\): error"),
        ("k.cu --arch 90", 'written like "sm_90"'),
        ("k.cu -k absent<int>", "absent"),
        ("k.cu -o k.exe", r"\.cubin, \.fatbin, \.ptx or \.ltoir"),
        ("k.cu -o absent/k.cubin", "absent/k.cubin: No such file"),
        ("k.cu --arch compute_90 -o k.cubin", "compute_90 gives no cubin"),
        ("binary.cu", "NUL"),
        ("broken.ptx", "(?i)ptx"),
        ("broken.ptx -o ./broken.ptx", "overwrite"),
    ],
)
def test_compile_answers_bad_input_with_a_message(command, tmp_path, line, cause):
    (tmp_path / "binary.cu").write_bytes(b"\x7fELF\0and more of the same")
    (tmp_path / "broken.ptx").write_text("nonsense")
    status, out, err = command(f"compile --arch sm_90 {line}")
    assert (status, out) == (1, "")
    assert re.search(cause, err.partition("error: ")[2])
    assert (tmp_path / "broken.ptx").read_text() == "nonsense"


def test_without_a_gpu_compile_needs_only_an_architecture(tmp_path):
    (path := tmp_path / "k.cu").write_text(SOURCE)
    status, _, err = in_child("compile", str(path), driver="none")
    assert (status, "No NVIDIA driver" in err, "--arch sm_90" in err) == (1, True, True)
    status, out, _ = in_child("compile", str(path), "--arch", "sm_90", driver="none")
    assert (status, "stage(float*, int)" in out) == (0, True)


def test_cache_shows_and_clears_entries(command, tmp_path, monkeypatch):
    from cuda.core import Program

    monkeypatch.setenv("CUDA_CORE_CACHE_DIR", str(tmp_path / "cache"))
    Program(SOURCE, options={"arch": "sm_90"}).compile()
    assert re.search(r"Entries +[1-9]", command("cache")[1])
    status, out, _ = command("cache clear")
    assert status == 0
    assert re.search(r"Removed ([1-9]\d*) of \1 entries.*Entries +0", out, re.S)


@pytest.mark.parametrize(("variable", "value"), [("CUDA_CORE_CACHE_DIR", "k.cu"), ("CUDA_CORE_CACHE_MAX_BYTES", "big")])
def test_cache_names_a_bad_setting(command, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    status, _, err = command("cache")
    assert (status, variable in err) == (1, True)
