"""The options of `Program`, as one table that feeds the compilers, the cache key and `help()`."""

# ruff: noqa: RUF009
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.core._cache.stores import user_cache_folder
from cuda.core._compiler.flags import DeviceArch, current_arch, option, table, tabulated
from cuda.core._driver.errors import CUDAError
from cuda.core._support.options import as_options
from cuda.core._support.values import as_list, encoded, flags_of, given, render

DEFAULT_NAME = "default_program"
_WITHOUT_GPU = (3, 34, 100)  # No driver, only its stub, and no device.

Macro = str | tuple[str, str]
Text = str | Sequence[str]
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@tabulated
@dataclasses.dataclass(repr=False)
class ProgramOptions:
    """How `Program` compiles. An option left at None keeps the compiler's default."""

    __module__ = "cuda.core"  # Pickles name the class by this, so they survive a move of this file.

    name: str | None = option(None, "File name in diagnostics, and the result's name.", default=DEFAULT_NAME, nvvm=None)
    arch: Text | None = option(
        None, '"sm_90", "compute_90" for PTX alone, or a list for a fatbin. Default: the current device.', nvvm=None
    )
    relocatable_device_code: bool | None = option("--relocatable-device-code={bool}", "Make code that can be linked.")
    extensible_whole_program: bool | None = option("--extensible-whole-program", "Allow calls into the device runtime.")
    debug: bool | None = option("--device-debug", "Add debug information and stop optimizing.", nvvm="-g")
    lineinfo: bool | None = option("--generate-line-info", "Add line numbers for profilers.")
    device_code_optimize: bool | None = option("--dopt=on", "Optimize even with `debug`.", nvvm="-opt={level}")
    ptxas_options: Text | None = option("--ptxas-options={value}", 'Flags for the assembler, such as ["-v", "-O2"].')
    max_register_count: int | None = option("--maxrregcount={value}", "Most registers that a thread may use.")
    ftz: bool | None = option("--ftz={bool}", "Flush float32 denormals to zero.", nvvm="-ftz={bit}")
    prec_sqrt: bool | None = option("--prec-sqrt={bool}", "IEEE float32 roots (default on).", nvvm="-prec-sqrt={bit}")
    prec_div: bool | None = option("--prec-div={bool}", "IEEE float32 division (default on).", nvvm="-prec-div={bit}")
    fma: bool | None = option("--fmad={bool}", "Fuse multiplies and adds (default on).", nvvm="-fma={bit}")
    use_fast_math: bool | None = option("--use_fast_math", "Trade accuracy for speed in float32 math.")
    extra_device_vectorization: bool | None = option("--extra-device-vectorization", "Vectorize harder.")
    link_time_optimization: bool | None = option("--dlink-time-opt", 'Make code for the "ltoir" target.', nvvm=None)
    gen_opt_lto: bool | None = option("--gen-opt-lto", "Optimize LTO code before it is written.")
    define_macro: Macro | Sequence[Macro] | None = option(
        "--define-macro={value}", 'Macros to define: "NAME", a ("NAME", "value") tuple, or a list of either.'
    )
    undefine_macro: Text | None = option("--undefine-macro={value}", "Macros to undefine.")
    include_path: Paths | None = option("--include-path={value}", "Folders searched for headers, before CUDA's own.")
    use_bundled_headers: bool | None = option("--use-bundled-headers={value}", "Use the headers inside NVRTC 13.3+.")
    pre_include: Paths | None = option("--pre-include={value}", "Headers read before the source.")
    no_source_include: bool | None = option("--no-source-include", "Do not look for headers beside their includer.")
    std: str | None = option("--std={value}", 'C++ dialect (default "c++17").')
    builtin_move_forward: bool | None = option("--builtin-move-forward={bool}", "Predefine std::move and std::forward.")
    builtin_initializer_list: bool | None = option(
        "--builtin-initializer-list={bool}", "Predefine std::initializer_list."
    )
    disable_warnings: bool | None = option("--disable-warnings", "Report no warnings.")
    restrict: bool | None = option("--restrict", "Promise that no two pointer parameters of a kernel alias.")
    device_as_default_execution_space: bool | None = option(
        "--device-as-default-execution-space", "Read unmarked functions and variables as __device__."
    )
    device_int128: bool | None = option("--device-int128", "Enable __int128.")
    optimization_info: str | None = option("--optimization-info={value}", 'Log one kind of optimization: "inline".')
    no_display_error_number: bool | None = option("--no-display-error-number", "Leave numbers out of diagnostics.")
    diag_error: int | Sequence[int] | None = option("--diag-error={value}", "Diagnostics to turn into errors.")
    diag_suppress: int | Sequence[int] | None = option("--diag-suppress={value}", "Diagnostics to silence.")
    diag_warn: int | Sequence[int] | None = option("--diag-warn={value}", "Diagnostics to turn into warnings.")
    brief_diagnostics: bool | None = option("--brief-diagnostics={bool}", "Do not quote source lines in diagnostics.")
    time: str | None = option("--time={value}", "CSV file that receives the time of each phase.")
    split_compile: int | None = option("--split-compile={value}", "Optimizer threads; 0 is one per processor.")
    fdevice_syntax_only: bool | None = option("--fdevice-syntax-only", "Check the source, but make no usable code.")
    minimal: bool | None = option("--minimal", "Compile faster, without textures and the device runtime.")
    no_cache: bool | None = option("--no-cache", "Bypass the default cache and the compiler's own.", nvvm=None)
    fdevice_time_trace: str | None = option("--fdevice-time-trace={value}", "JSON file for a trace of the compile.")
    device_float128: bool | None = option("--device-float128", "Enable __float128.")
    frandom_seed: str | None = option("--frandom-seed={value}", "Seed for generated symbol names.")
    ofast_compile: str | None = option("--Ofast-compile={value}", 'Optimize less: "0", "min", "mid" or "max".')
    pch: bool | None = option("--pch", "Let NVRTC 12.8+ make and find precompiled headers in `pch_dir`.")
    create_pch: str | None = option("--create-pch={value}", "Precompiled header file to write.")
    use_pch: str | None = option("--use-pch={value}", "Precompiled header file to read, made by this process.")
    pch_dir: str | None = option("--pch-dir={value}", "Folder for precompiled headers.")
    pch_verbose: bool | None = option("--pch-verbose={bool}", "Log why a precompiled header was passed over.")
    pch_messages: bool | None = option("--pch-messages={bool}", "Log each precompiled header made or used.")
    instantiate_templates_in_pch: bool | None = option(
        "--instantiate-templates-in-pch={bool}", "Store template instances in the precompiled header."
    )
    extra_sources: Sequence[tuple[str, str | bytes | bytearray]] | None = option(
        None, "More NVVM modules, as (name, text or bitcode) pairs.", nvvm=None
    )
    use_libdevice: bool | None = option(None, "Give NVVM code the __nv_* math functions.", nvvm=None)
    numba_debug: bool | None = option("--numba-debug", "Lay out debug information for Numba.", nvvm="-numba-debug")
    headers: Mapping[str, str] | None = option(None, "Headers held in memory, as {name in #include: text}.")
    extra_flags: Text | None = option("{value}", "Flags passed to the compiler as they are.", nvvm="{value}")
    check_bounds: bool | None = option(
        "--define-macro=CUDA_CORE_CHECK_BOUNDS={bit}", "Check each index of a cuda_core::Array (default on).", nvvm=None
    )
    compiler: str | None = option(None, '"nvrtc" or "nvcc". Default: NVRTC, and nvcc for a source with host code.')

    def __post_init__(self) -> None:
        given(self)  # This raises if an option that takes one value has several.
        if self.name is None:
            self.name = DEFAULT_NAME
        if self.arch is None:
            self.arch = current_arch()
        if self.compiler not in (None, "nvrtc", "nvcc"):
            raise ValueError(f'compiler must be "nvrtc", "nvcc" or None, not {self.compiler!r}.')
        _check_extra_sources(self.extra_sources)
        if self.headers is not None and not (
            isinstance(self.headers, Mapping) and all(isinstance(x, str) for item in self.headers.items() for x in item)
        ):
            raise TypeError("headers must map each header's name to its text, both as str.")

    def __repr__(self) -> str:
        return f"ProgramOptions(name={self.name!r}, arch={self.arch!r})"

    def as_bytes(self, backend: str, target_type: str | None = None) -> list[bytes]:
        """Return the compiler flags that these options stand for.

        Args:
            backend: "nvrtc" or "nvvm".
            target_type: For NVVM, "ltoir" adds the flag that makes LTO code.

        Raises:
            CUDAError: An option is set that NVVM lacks.

        Example:
            >>> ProgramOptions(arch="sm_90", std="c++20").as_bytes("nvrtc")
            [b'-arch=sm_90', b'--std=c++20']
        """
        match str(backend).lower():
            case "nvrtc":
                flags = nvrtc_flags(self)
            case "nvvm":
                flags = nvvm_flags(self, target_type)
            case _:
                raise ValueError(f'backend must be "nvrtc" or "nvvm", not {backend!r}.')
        return encoded(flags)


def as_program_options(options: Any) -> ProgramOptions:
    """Read the `options` of a `Program`. Where there is no GPU, it can still be made and sent to a machine with one."""
    try:
        return as_options(ProgramOptions, options)
    except CUDAError as error:
        if error.code not in _WITHOUT_GPU:
            raise
        return ProgramOptions(**{**(options or {}), "arch": DeviceArch()})


def one_arch(options: ProgramOptions) -> str:
    if not isinstance(arch := options.arch, str):
        if isinstance(arch, bytes):
            return os.fsdecode(arch)
        raise TypeError(f'Option arch takes one value here, not {arch!r}. A list is for compile("fatbin").')
    return arch


def nvrtc_flags(options: ProgramOptions) -> list[str]:
    return flags_of(options, one_arch(options), _CONVERTERS)


def nvvm_flags(options: ProgramOptions, target_type: str | None) -> list[str]:
    refused = [field.name for field, _ in given(options) if "nvvm" not in field.metadata]
    if refused:
        raise CUDAError(f"NVVM has no equivalent of {', '.join(refused)}. Leave that out of the options.")
    flags = render("arch", "-arch={value}", one_arch(options).replace("sm_", "compute_"))
    for field in table(ProgramOptions):
        flags += render(field.name, field.metadata.get("nvvm"), getattr(options, field.name))
    return [*flags, "-gen-lto"] if target_type and target_type.lower() == "ltoir" else flags


def spelt_macros(value: Any) -> list[str]:
    def spell(macro: Any) -> str:
        if isinstance(macro, str):
            return macro
        match macro:
            case tuple([str(name), str() | int() | float() as text]) if not isinstance(text, bool):
                return f"{name}={text}"
        raise RuntimeError(f'define_macro takes "NAME", ("NAME", "value") or a list of them, not {macro!r}.')

    is_pair = isinstance(value, tuple) and len(value) > 1 and not any(isinstance(item, tuple) for item in value)
    return [spell(macro) for macro in ([value] if is_pair else as_list(value))]


_CONVERTERS = {
    "define_macro": spelt_macros,
    "use_bundled_headers": lambda _: user_cache_folder("cuda-python", "nvrtc-bundled-headers"),
}


def _check_extra_sources(sources: Any) -> None:
    if sources is None:
        return
    if not isinstance(sources, list | tuple):
        raise TypeError(f"extra_sources must be a list of (name, source) pairs, not {type(sources).__name__}.")
    for index, pair in enumerate(sources):
        match pair:
            case (str(name), str() | bytes() | bytearray() as source):
                if not source:
                    raise ValueError(f"extra_sources[{index}] ({name!r}) is empty.")
            case _:
                raise TypeError(f"extra_sources[{index}] must be a pair of a str name and text or bitcode.")
