"""`%%cuda`, in an IPython shell."""

import numpy as np
import pytest

from cuda.core import LaunchConfig, NVRTCError, launch
from support import run_script

TEMPLATE = "template <class T> __global__ void scale(T* x) { *x += *x; }"
pytestmark = pytest.mark.extension


@pytest.fixture
def shell(tmp_path, monkeypatch, device):
    interactive = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    for name in ("excepthook", "displayhook"):
        monkeypatch.setattr(f"sys.{name}", getattr(interactive.sys, name))
    config = pytest.importorskip("traitlets.config").Config(HistoryManager={"enabled": False})
    shell = interactive.InteractiveShell(config=config)
    shell.run_line_magic("load_ext", "cuda.core")
    yield shell
    shell.reset()
    shell.cleanup()
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(interactive.sys).pop(name, None)


def test_kernels_become_variables(shell, capsys):
    cell = '%%cuda\n__global__ void a(float*) {}\nextern "C" __global__ void lambda(int) {}\n'
    shell.run_cell(cell + "namespace n { __global__ void a() {} }").raise_error()
    signatures = [str(shell.user_ns[name].signature) for name in ("a", "lambda_", "n_a")]
    assert signatures == ["a(float*)", "lambda(int)", "n::a()"]
    assert "lambda_ = lambda(int)" in capsys.readouterr().out


def test_the_line_names_instances_and_takes_python_values(shell):
    shell.user_ns["kind"] = "double"
    shell.run_cell(f"%%cuda -DREAL={{kind}} -k real=scale<REAL> -k 'scale<unsigned int>' --code code\n{TEMPLATE}")
    assert str(shell.user_ns["real"].signature) == "scale<double>(double*)"
    assert shell.user_ns["scale_unsigned_int"] == shell.user_ns["code"].get_kernel("scale<unsigned int>")


@pytest.mark.parametrize("blank_lines", [0, 2])
def test_an_error_points_at_the_line_of_the_cell(shell, capsys, blank_lines):
    shell.user_ns["k"] = "kept"
    result = shell.run_cell("\n" * blank_lines + "%%cuda\n__global__ void k() {\n    oops;\n}")
    shown = "".join(capsys.readouterr())
    assert isinstance(result.error_in_exec, NVRTCError)
    assert f"cell({3 + blank_lines}): error" in shown
    assert "Traceback" not in shown
    assert shell.user_ns["k"] == "kept"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--unknown", "unrecognized arguments"),
        ("--code 1st", "cannot be the name"),
        ("-k a=scale<int> -k a=scale<float>", "would both be 'a'"),
        ("-k 'scale<int>", "quotation"),
    ],
)
def test_a_wrong_line_names_the_cause(shell, line, cause):
    assert cause in str(shell.run_cell(f"%%cuda {line}\n{TEMPLATE}").error_in_exec)


def test_a_cell_without_kernels_says_so(shell, capsys):
    shell.run_cell("%%cuda\n__device__ void helper() {}").raise_error()
    assert "no kernels" in capsys.readouterr().out


@pytest.mark.gpu
def test_running_an_edited_cell_replaces_the_kernel(shell, device, stream):
    x = device.empty(1, "i4", stream=stream)
    for value in (1, 2):
        shell.run_cell(f"%%cuda\n__global__ void put(int* x) {{ *x = {value}; }}").raise_error()
        launch(stream, LaunchConfig(grid=1, block=1), shell.user_ns["put"], x)
        np.testing.assert_array_equal(x.to_numpy(stream=stream), [value])


def test_without_a_gpu_the_error_does_not_offer_an_architecture(tmp_path):
    pytest.importorskip("IPython")
    script = """
        from IPython import InteractiveShell

        shell = InteractiveShell()
        shell.run_line_magic("load_ext", "cuda.core")
        shell.run_cell("%%cuda\\n__global__ void k() {}")
    """
    shown = run_script(script, driver="none", env={"IPYTHONDIR": str(tmp_path)}).stdout
    assert ("No NVIDIA driver" in shown, "needs a GPU" in shown, "--arch" in shown) == (True, True, False)


def test_a_template_becomes_a_variable_that_gives_instances(shell, capsys):
    shell.run_cell(f"%%cuda --program program\nnamespace n {{ {TEMPLATE} }}").raise_error()
    assert "n_scale = template n::scale<...>" in capsys.readouterr().out
    assert str(shell.user_ns["n_scale"](np.float16).signature) == "n::scale<__half>(__half*)"
    assert shell.user_ns["program"].kernel("n::scale", np.float16) is shell.user_ns["n_scale"](np.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("access", ["x(4) = 1", "x(0) = x(4)"])
def test_an_index_out_of_bounds_names_the_line_of_the_cell(shell, device, stream, access):
    cell = f"%%cuda\n#include <cuda_core/array>\n__global__ void k(cuda_core::Array<int, 1> x) {{\n{access};\n}}"
    shell.run_cell(cell).raise_error()
    shell.push({"launch": launch, "one": LaunchConfig(grid=1, block=1), "stream": stream})
    shell.push({"x": device.zeros(5, "i4", stream=stream)})
    error = shell.run_cell("launch(stream, one, k, x[:4]); stream.sync()").error_in_exec
    assert isinstance(error, IndexError) and "index 4 at line 4 of cell" in str(error)
    assert shell.run_cell("x.to_numpy().tolist()").result == [0] * 5
    shell.run_cell("launch(stream, one, k, x); stream.sync()").raise_error()
