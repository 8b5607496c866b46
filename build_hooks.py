"""The build backend: setuptools for packaging, ninja for a parallel and incremental build of the extensions.

`python build_hooks.py [WORD...]` rebuilds in place, optionally only the extensions whose path holds a word.
CYTHON, CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import filecmp
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
from setuptools import Extension
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
SOURCE = Path("cuda_core")
DRIVER = SOURCE / "cuda/core/_driver"
BUILD = Path("build", sysconfig.get_config_var("SOABI"))
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
RUNTIME = "cuda.core._driver.runtime"
# Methods are CPython's own kind, because Cython's are slower and do not check the type of `self`. A module of public
# functions or plain classes starts with `# cython: binding=True`, so that `inspect` sees their annotations.
DIRECTIVES = (
    "annotation_typing=False,auto_pickle=False,freethreading_compatible=True,cdivision=True,"
    "binding=False,embedsignature=True,embedsignature.format=clinic"
)

RULES = """
builddir = {build}
rule declare
  command = {python} ci/declare_driver.py {cuda_include} $out
  description = Declaring the driver
  restat = 1
rule cython
  command = {cython} -3 --cplus --depfile -X {directives} -I {source} -I {build} --module-name $module $
    $in -o $out
  depfile = $out.dep
  description = Translating $in
rule compile
  command = {cxx} -std=c++17 -O2 -g0 -fPIC -fno-plt -fvisibility=hidden -fvisibility-inlines-hidden $
    -fno-strict-aliasing -fwrapv -DNDEBUG $
    -I{source}/cuda/core -isystem {cuda_include} -isystem {python_include} {cxxflags} -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $in
rule link
  command = {cxx} -shared -Wl,--as-needed $in $flags {ldflags} -o $out
  description = Linking $out
"""


def extension_sources() -> dict[str, Path]:
    """Each extension's module name and its Cython source, relative to the root."""
    paths = sorted(path.relative_to(ROOT) for path in (ROOT / SOURCE / "cuda").rglob("*.pyx"))
    return {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in paths}


def library(module: str) -> Path:
    return BUILD / (module.replace(".", "/") + SUFFIX)


def ninja_file() -> str:
    header = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    python = shlex.quote(sys.executable)
    lines = [
        RULES.format(
            build=BUILD,
            source=SOURCE,
            directives=DIRECTIVES,
            python=python,
            cuda_include=shlex.quote(str(header)),
            python_include=shlex.quote(sysconfig.get_path("include")),
            cython=os.environ.get("CYTHON", f"{python} -m cython"),
            cxx=os.environ.get("CXX", "c++"),
            cxxflags=os.environ.get("CXXFLAGS", ""),
            ldflags=os.environ.get("LDFLAGS", "-s"),
        ),
        f"build {BUILD}/cuda_h.pxd: declare | ci/declare_driver.py {DRIVER}/entry_points.def {DRIVER}/cuda_api.h",
    ]
    # The runtime extension holds all the C++ and its state. The others link to it.
    paths = sorted(path.relative_to(ROOT) for path in (ROOT / SOURCE / "cuda").rglob("*.cpp"))
    native = {path: BUILD / f"native/{path.parent.name}/{path.stem}.o" for path in paths}
    lines += [f"build {output}: compile {source}" for source, output in native.items()]
    for module, source in extension_sources().items():
        stem = BUILD / module.replace(".", "/")
        lines.append(f"build {stem}.cpp: cython {source} | {BUILD}/cuda_h.pxd\n  module = {module}")
        lines.append(f"build {stem}.o: compile {stem}.cpp")
        if module == RUNTIME:
            inputs = " ".join(map(str, native.values()))
            flags = f"-ldl -pthread -Wl,-Bsymbolic,-soname,{library(RUNTIME).name}"
        else:
            inputs = str(library(RUNTIME))
            flags = f"'-Wl,-rpath,$$ORIGIN/{os.path.relpath(DRIVER, source.parent)}'"
        lines.append(f"build {library(module)}: link {stem}.o {inputs}\n  flags = {flags}")
    return "\n".join(lines) + "\n"


def run_ninja(modules: list[str]) -> int:
    (ROOT / BUILD).mkdir(parents=True, exist_ok=True)
    (ROOT / BUILD / "build.ninja").write_text(ninja_file())
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    jobs = str(len(os.sched_getaffinity(0)))
    command = [program, "-f", str(BUILD / "build.ninja"), "-j", jobs, "-k", "0", *map(str, map(library, modules))]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


def install(module: str, destination: Path) -> None:
    if destination.exists() and filecmp.cmp(ROOT / library(module), destination):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)  # Writing in place would crash a process that has the old file mapped.
    shutil.copy2(ROOT / library(module), destination)


def write_stubs(folder: str | Path) -> None:
    subprocess.run([sys.executable, ROOT / "ci/generate_stubs.py", folder], check=True)


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        self.distribution.ext_modules = [Extension(module, []) for module in extension_sources()]
        super().finalize_options()

    def build_extensions(self) -> None:
        if run_ninja(list(extension_sources())):
            raise SystemExit("cuda.core did not build. It needs a C++17 compiler and Python's headers.")
        for module in extension_sources():
            install(module, Path(self.get_ext_fullpath(module)))
        write_stubs(ROOT / SOURCE if self.editable_mode else self.build_lib)


if __name__ == "__main__":
    words = [*(sys.argv[1:] or [""]), "/runtime."]
    chosen = {module: path for module, path in extension_sources().items() if any(word in str(path) for word in words)}
    status = run_ninja(list(chosen))
    for module, path in chosen.items():
        if (ROOT / library(module)).exists():
            install(module, ROOT / path.with_suffix(SUFFIX))
    sys.exit(status)
