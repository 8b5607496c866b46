"""Every example runs on a GPU. On the fake driver, where no kernel runs, each must reach its checks and fail them."""

import ast
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import gpu_library, run_script
from support.scripts import _environment

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py"))
FRAMEWORKS = {"rms_norm_torch.py": "torch", "rms_norm_jax.py": "jax"}
NEEDS = FRAMEWORKS | {"dask_workers.py": "distributed", "mpi_halo_exchange.py": "mpi4py"}
SAYS = {"dask_workers.py": "2 workers found", "mpi_halo_exchange.py": "2 ranks took"}

# Lets a program go on after a wrong value. It is loaded as sitecustomize, so the program runs as it is.
FORGIVE = """
import functools, numpy.testing

def forgiving(check, *args, **kwargs):
    try:
        check(*args, **kwargs)
    except AssertionError:
        print("a check failed", flush=True)

for name in ("assert_allclose", "assert_array_equal"):
    setattr(numpy.testing, name, functools.partial(forgiving, getattr(numpy.testing, name)))
"""
RUN_NOTEBOOK = """
import json, sys, nbclient, nbformat

notebook = nbformat.read(sys.argv[1], 4)
notebook.cells.insert(0, nbformat.v4.new_code_cell(sys.argv[2]))
nbclient.execute(notebook, timeout=200)
print(json.dumps([output for cell in notebook.cells for output in cell.get("outputs", [])]))
"""

pytestmark = [pytest.mark.extension, pytest.mark.timeout(300)]


def need(*modules):
    for module in filter(None, modules):
        if module in ("torch", "cupy", "jax"):
            gpu_library(module)
        elif not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")


def mpi_launcher():
    """The command and its environment, for MPICH or Open MPI, on this machine alone."""
    folders = [os.path.dirname(sys.executable), *(f"{folder}/bin" for folder in sys.path), os.environ["PATH"]]
    found = next(filter(None, (shutil.which(n, path=os.pathsep.join(folders)) for n in ("mpirun", "mpiexec"))), None)
    if not found:
        pytest.skip("needs mpirun")
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_btl": "self,vader"}
    env |= {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm"}
    if (library := Path(found).parents[1] / "lib/libmpi.so.12").exists():
        env["MPI4PY_LIBMPI"] = str(library)
    return [found, "-n", "2", sys.executable, "-m", "mpi4py"], env


def run_example(name, site=None):
    need(NEEDS.get(name))
    command, env = mpi_launcher() if name.startswith("mpi") else ([sys.executable], {})
    env = _environment(None, env, {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [site, env["PYTHONPATH"]]))
    result = subprocess.run([*command, EXAMPLES / name], env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert SAYS.get(name, " ") in result.stdout
    return result.stdout


def run_notebook(folder, first_cell=""):
    need("nbclient", "ipykernel", "matplotlib")
    # A kernel of this interpreter, whatever others are installed.
    (spec := folder / "kernels/python3").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
    env = dict.fromkeys(["JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"], str(folder))
    result = run_script(RUN_NOTEBOOK, str(EXAMPLES / "tuning.ipynb"), first_cell, env=env, timeout=280)
    outputs = json.loads(result.stdout.splitlines()[-1])
    kinds = [kind for output in outputs for kind in output.get("data", ())]
    assert [kinds.count(kind) for kind in ("text/html", "image/png", "image/svg+xml")] == [4, 1, 1]
    text = "".join(output.get("text", "") for output in outputs)
    assert "Traceback" not in text
    assert "matches NumPy" in text
    return text


@pytest.mark.gpu
@pytest.mark.unsanitized  # `ci/gpu` gives them to the sanitizer directly.
@pytest.mark.parametrize("name", SCRIPTS)
def test_example_passes_its_checks(name, device):
    if name in ("clusters.py", "tma_transpose.py") and device.compute_capability < (9, 0):
        pytest.skip("needs compute capability 9.0")
    print(run_example(name))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_notebook_passes_its_checks_in_a_kernel(tmp_path):
    print(run_notebook(tmp_path))


@pytest.mark.fake
@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in FRAMEWORKS])
def test_example_notices_that_no_kernel_ran(name, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FORGIVE)
    assert "a check failed" in run_example(name, str(tmp_path))


@pytest.mark.fake
def test_notebook_notices_that_no_kernel_ran(tmp_path):
    assert "a check failed" in run_notebook(tmp_path, FORGIVE)


INSTANCES = {
    "templates.py": ["scale<float>"],
    "rms_norm.py": ["forward<float, 64, 4, 2>", "backward<float, 64>"],
    "tuned_matmul.py": ["product<2, 8>"],
}


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name not in FRAMEWORKS])
def test_kernels_compile_for_sm_90(name):
    from cuda.core import Program

    assignments = (node for node in ast.parse((EXAMPLES / name).read_text()).body if isinstance(node, ast.Assign))
    (source,) = (node.value.value for node in assignments if ast.unparse(node.targets[0]) == "SOURCE")
    options = {"arch": "sm_90", "relocatable_device_code": "extern __device__" in source or None}
    code = Program(source, options=options).compile(name_expressions=INSTANCES.get(name, ()))
    assert len(code.kernel_names) == source.count("__global__")


def test_notebook_stores_no_output():
    cells = json.loads((EXAMPLES / "tuning.ipynb").read_text())["cells"]
    assert cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_index_lists_every_example():
    assert sorted(re.findall(r"^\| \[`(.+?)`", (EXAMPLES / "README.md").read_text(), re.M)) == sorted(
        [*SCRIPTS, "tuning.ipynb"]
    )
