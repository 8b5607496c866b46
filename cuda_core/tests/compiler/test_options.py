import contextlib
import dataclasses
import functools
import warnings
import weakref
from pathlib import Path

import pytest

from compiler.samples import ARCH, SCALE, STORE, link, program, stored_value
from cuda.core import LinkerOptions, ProgramOptions
from support import run_script

SWITCHES = {
    "extensible_whole_program": "--extensible-whole-program",
    "debug": "--device-debug",
    "lineinfo": "--generate-line-info",
    "device_code_optimize": "--dopt=on",
    "use_fast_math": "--use_fast_math",
    "extra_device_vectorization": "--extra-device-vectorization",
    "link_time_optimization": "--dlink-time-opt",
    "gen_opt_lto": "--gen-opt-lto",
    "use_bundled_headers": "--use-bundled-headers=",
    "no_source_include": "--no-source-include",
    "disable_warnings": "--disable-warnings",
    "restrict": "--restrict",
    "device_as_default_execution_space": "--device-as-default-execution-space",
    "device_int128": "--device-int128",
    "no_display_error_number": "--no-display-error-number",
    "fdevice_syntax_only": "--fdevice-syntax-only",
    "minimal": "--minimal",
    "no_cache": "--no-cache",
    "device_float128": "--device-float128",
    "pch": "--pch",
    "numba_debug": "--numba-debug",
}
BOOLEANS = {
    "relocatable_device_code": "--relocatable-device-code",
    "ftz": "--ftz",
    "prec_sqrt": "--prec-sqrt",
    "prec_div": "--prec-div",
    "fma": "--fmad",
    "builtin_move_forward": "--builtin-move-forward",
    "builtin_initializer_list": "--builtin-initializer-list",
    "brief_diagnostics": "--brief-diagnostics",
    "pch_verbose": "--pch-verbose",
    "pch_messages": "--pch-messages",
    "instantiate_templates_in_pch": "--instantiate-templates-in-pch",
}
VALUES = {
    "ptxas_options": (["-v", "-O2"], "--ptxas-options=-v --ptxas-options=-O2"),
    "max_register_count": (32, "--maxrregcount=32"),
    "define_macro": (["A", ("B", "2")], "--define-macro=A --define-macro=B=2"),
    "undefine_macro": (("A", "B"), "--undefine-macro=A --undefine-macro=B"),
    "include_path": (".", "--include-path=."),
    "pre_include": ("empty.h", "--pre-include=empty.h"),
    "std": ("c++20", "--std=c++20"),
    "optimization_info": ("inline", "--optimization-info=inline"),
    "diag_error": (177, "--diag-error=177"),
    "diag_suppress": ([177, 550], "--diag-suppress=177 --diag-suppress=550"),
    "diag_warn": (177, "--diag-warn=177"),
    "time": ("time.csv", "--time=time.csv"),
    "split_compile": (0, "--split-compile=0"),
    "fdevice_time_trace": ("trace", "--fdevice-time-trace=trace"),
    "frandom_seed": ("7", "--frandom-seed=7"),
    "ofast_compile": ("max", "--Ofast-compile=max"),
    "create_pch": ("a.pch", "--create-pch=a.pch"),
    "use_pch": ("a.pch", "--use-pch=a.pch"),
    "pch_dir": (".", "--pch-dir=."),
}
# These depend on the compiler's version, the architecture, a file or another option.
MAY_BE_REFUSED = {"use_bundled_headers", "numba_debug", "device_float128", "use_pch", "gen_opt_lto"}
LINKER_SWITCHES = {
    "time": "-time",
    "verbose": "-verbose",
    "link_time_optimization": "-lto",
    "ptx": "-ptx",
    "debug": "-g",
    "lineinfo": "-lineinfo",
    "optimize_unused_variables": "-optimize-unused-variables",
    "no_cache": "-no-cache",
    "incremental": "-r",
}
LINKER_VALUES = {
    "max_register_count": (32, "-maxrregcount=32"),
    "optimization_level": (0, "-O0"),
    "ftz": (True, "-ftz=1"),
    "prec_div": (False, "-prec-div=0"),
    "prec_sqrt": (False, "-prec-sqrt=0"),
    "fma": (False, "-fma=0"),
    "kernels_used": (["scale", "b"], "-kernels-used=scale -kernels-used=b"),
    "variables_used": ("v", "-variables-used=v"),
    "ptxas_options": ("-v", "-Xptxas=-v"),
    "split_compile": (0, "-split-compile=0"),
    "split_compile_extended": (1, "-split-compile-extended=1"),
}
CASES = (
    {name: (True, flag) for name, flag in SWITCHES.items()}
    | {name: (True, f"{flag}=true") for name, flag in BOOLEANS.items()}
    | VALUES
)


def flags(backend="nvrtc", **options):
    return b" ".join(ProgramOptions(arch=ARCH, **options).as_bytes(backend)[1:]).decode()


def test_the_tables_here_cover_every_option():
    flagless = {"name", "arch", "extra_sources", "use_libdevice", "headers", "extra_flags", "check_bounds", "compiler"}
    assert {field.name for field in dataclasses.fields(ProgramOptions)} - flagless == set(CASES)
    linker_options = {field.name for field in dataclasses.fields(LinkerOptions)} - {"name", "arch", "numba_debug"}
    assert linker_options == {*LINKER_SWITCHES, *LINKER_VALUES}


@pytest.mark.extension
@pytest.mark.parametrize("name", CASES)
@pytest.mark.toolkit(12, 9)
def test_each_option_reaches_nvrtc(name, compiles, tmp_path, monkeypatch):
    from cuda.core import NVRTCError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Path("empty.h").touch()
    value, expected = CASES[name]
    with contextlib.suppress(*[NVRTCError] * (name in MAY_BE_REFUSED)):
        program(SCALE, **{name: value}).compile("ptx")
    assert " ".join(compiles[0]).startswith(f"-arch={ARCH} {expected}")


def test_false_and_none_switch_nothing_on():
    assert flags(**dict.fromkeys(CASES)) == ""
    assert flags(**dict.fromkeys(SWITCHES, False)) == ""
    for name, flag in BOOLEANS.items():
        assert flags(**{name: False}) == f"{flag}=false"


@pytest.mark.extension
def test_false_turns_off_options_with_values_and_linker_switches():
    assert flags(**dict.fromkeys(VALUES, False)) == ""
    assert flags(extra_flags=False) == flags("nvvm", **dict.fromkeys(VALUES, False)) == ""
    for options in (dict.fromkeys(LINKER_SWITCHES, False), dict.fromkeys([*LINKER_SWITCHES, *LINKER_VALUES])):
        assert LinkerOptions(arch=ARCH, **options).as_bytes() == [b"-arch=sm_90"]
    off = LinkerOptions(arch=ARCH, **dict.fromkeys(LINKER_VALUES, False))
    assert off.as_bytes() == b"-arch=sm_90 -ftz=0 -prec-div=0 -prec-sqrt=0 -fma=0".split()


@pytest.mark.extension
@pytest.mark.parametrize("name", [*LINKER_SWITCHES, *LINKER_VALUES])
@pytest.mark.toolkit(12, 9)
def test_each_option_reaches_nvjitlink(name, monkeypatch):
    from cuda.bindings import nvjitlink

    if name == "incremental" and nvjitlink.version() < (13, 2):
        with pytest.raises(RuntimeError, match=r"needs nvJitLink 13\.2"):
            LinkerOptions(arch=ARCH, incremental=True).as_bytes()
        return
    calls, create = [], nvjitlink.create
    monkeypatch.setattr(nvjitlink, "create", lambda count, flags: calls.append(flags) or create(count, flags))
    value, expected = LINKER_VALUES.get(name) or (True, LINKER_SWITCHES[name])
    code = program(SCALE, link_time_optimization=True).compile("ltoir")
    result = link(code, target="ptx" if name == "ptx" else "cubin", **{"link_time_optimization": True, name: value})
    assert f" {expected} " in f"{' '.join(calls[0])} "
    assert b"scale" in result.code or name == "incremental"


def test_nvvm_has_its_own_spellings():
    assert flags("nvvm", debug=True, device_code_optimize=False, ftz=True, fma=False) == "-g -opt=0 -ftz=1 -fma=0"
    assert ProgramOptions(arch=ARCH).as_bytes("nvvm", "ltoir") == [b"-arch=compute_90", b"-gen-lto"]


def test_nvvm_refuses_what_it_cannot_apply():
    with pytest.raises(Exception, match="lineinfo") as caught:
        flags("nvvm", lineinfo=True)
    assert caught.typename == "CUDAError"
    assert flags("nvvm", lineinfo=False) == ""


@pytest.mark.extension
@pytest.mark.parametrize("name", CASES)
@pytest.mark.toolkit(12, 9)
def test_ptx_and_nvvm_apply_each_option_or_name_it(name, monkeypatch):
    from cuda.bindings import nvjitlink

    from cuda.core import CUDAError

    option, calls, create = {name: CASES[name][0]}, [], nvjitlink.create
    monkeypatch.setattr(nvjitlink, "create", lambda count, flags: calls.append(flags) or create(count, flags))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert program(".version 8.0\n.target sm_90\n.address_size 64\n", "ptx", **option).handle
    assert (len(calls[0]) > 1) != any(f"{name} is ignored" in str(warning.message) for warning in caught)
    try:
        # The target asks NVVM for LTO code, and it has no cache of its own.
        assert flags("nvvm", **option) or name in ("link_time_optimization", "no_cache")
    except CUDAError as error:
        assert f"no equivalent of {name}." in str(error)


def test_options_change_the_code():
    assert b"mul.ftz.f32" in program(SCALE, ftz=True).compile("ptx").code
    assert b"ftz" not in program(SCALE, ftz=False).compile("ptx").code
    assert stored_value(program(STORE, define_macro=("VALUE", "41")).compile("ptx")) == 41


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"define_macro": ("a", "b", "c")}, RuntimeError),
        ({"define_macro": 5}, RuntimeError),
        ({"extra_sources": "x"}, TypeError),
        ({"extra_sources": [("a",)]}, TypeError),
        ({"extra_sources": [("a", "")]}, ValueError),
        pytest.param({"headers": {"a.h": b""}}, TypeError, marks=pytest.mark.extension),
        pytest.param({"include_path": {"a"}}, TypeError, marks=pytest.mark.extension),
        pytest.param({"std": "c++17\0"}, TypeError, marks=pytest.mark.extension),
    ],
)
def test_malformed_options_are_refused(options, error):
    with pytest.raises(error):
        flags(**options)


def test_unknown_backends_are_refused():
    with pytest.raises(ValueError, match="backend"):
        flags("driver")
    with pytest.raises(ValueError, match="nvjitlink"):
        LinkerOptions(arch=ARCH).as_bytes("driver")


@pytest.mark.extension
def test_extra_flags_and_paths_pass_through():
    assert flags(include_path=Path("a b"), extra_flags=["-DX", "-w"]) == "--include-path=a b -DX -w"


def test_the_linker_warns_that_numba_debug_is_deprecated():
    with pytest.warns(DeprecationWarning, match="numba_debug"):
        LinkerOptions(numba_debug=False)


def test_the_default_architecture_is_the_current_device(device):
    assert repr(ProgramOptions(name=None)) == f"ProgramOptions(name='default_program', arch='sm_{device.arch}')"


@pytest.mark.extension
def test_without_a_driver_arch_is_all_that_is_needed():
    script = """
        from cuda.core import CUDAError, Linker, Program
        source = "__global__ void k(float*) {}"
        print(Linker(Program(source, options={"arch": "sm_90"}).compile("ptx"), options={"arch": "sm_90"})
              .link("cubin").kernel_names)
        try:
            Program(source).compile()
        except CUDAError as error:
            print(error)
    """
    output = run_script(script, driver="none").stdout
    assert output.startswith("['k']")
    assert 'arch="sm_90"' in output


TAKE_LISTS = {
    *("ptxas_options", "define_macro", "undefine_macro", "include_path", "pre_include", "extra_sources", "headers"),
    *("diag_error", "diag_suppress", "diag_warn", "extra_flags", "kernels_used", "variables_used"),
}


@pytest.mark.extension
@pytest.mark.parametrize("kind", [ProgramOptions, LinkerOptions])
@pytest.mark.parametrize("values", [["sm_90", "sm_80"], (False,), [], {1, 2}])
def test_several_values_for_an_option_that_takes_one_are_refused(kind, values):
    from cuda.core import Linker, Program

    code = program(SCALE).compile("ptx")
    for name in {field.name for field in dataclasses.fields(kind)} - TAKE_LISTS - {kind is ProgramOptions and "arch"}:
        message = f"Option {name} takes one value"
        with pytest.raises(TypeError, match=message):
            kind(**{"arch": ARCH, name: values})
        options = kind(arch=ARCH)
        setattr(options, name, values)
        if kind is LinkerOptions:
            with pytest.raises(TypeError, match=message):
                Linker(code, options=options).link("cubin")
            continue
        for source, code_type in [(SCALE, "c++"), (code.code.decode(), "ptx"), ("; IR", "nvvm")]:
            with pytest.raises(TypeError, match=message):
                Program(source, code_type, options).compile()


@pytest.mark.extension
@pytest.mark.parametrize("kind", [ProgramOptions, LinkerOptions])
def test_options_are_made_alike_in_every_way(kind):
    @dataclasses.dataclass(slots=True)
    class Slotted(kind):
        note: str = ""

    def as_bytes(options):
        return options.as_bytes("nvrtc" if kind is ProgramOptions else "nvjitlink")

    named, placed = kind(ftz=True, arch=ARCH, name="n", debug=True), kind("n", ARCH, debug=True, ftz=True)
    assert list(vars(named).items()) == list(vars(placed).items())
    late = kind(arch=ARCH, ftz=True)
    del late.debug  # As in a pickle from before there was such a field.
    late.debug = True
    assert len(as_bytes(named)) == 3
    assert as_bytes(named) == as_bytes(late) == as_bytes(Slotted(arch=ARCH, debug=True, ftz=True))
    assert kind(arch=ARCH).debug is None
    with pytest.raises(TypeError, match="unexpected keyword argument 'fast'"):
        kind(arch=ARCH, fast=True)


@pytest.mark.extension
def test_the_warning_about_numba_debug_points_to_the_caller():
    with pytest.warns(DeprecationWarning, match="numba_debug") as caught:
        LinkerOptions(numba_debug=True), LinkerOptions("name", numba_debug=True)
    assert [each.filename for each in caught] == [__file__] * 2


def test_the_warning_about_numba_debug_keeps_none_of_the_callers_variables():
    thing = set()
    watcher = weakref.ref(thing)
    with pytest.warns(DeprecationWarning, match="numba_debug"):
        LinkerOptions(numba_debug=True)
    del thing
    assert watcher() is None


def test_a_replaced_initializer_is_called(monkeypatch):
    monkeypatch.setattr(ProgramOptions, "__init__", functools.partialmethod(ProgramOptions.__init__, lineinfo=True))
    assert ProgramOptions(arch=ARCH).lineinfo is True
