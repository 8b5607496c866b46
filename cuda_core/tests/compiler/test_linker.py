import pickle
import shutil
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import nvjitlink

from compiler.samples import ARCH, CALLEE, CALLER, SCALE, link, program
from cuda.core import Linker, LinkerOptions, ObjectCode
from support import run_script


def relocatable(source, target, names=()):
    option = "link_time_optimization" if target == "ltoir" else "relocatable_device_code"
    return program(source, **{option: True}).compile(target, names)


@pytest.mark.parametrize("target", ["ptx", "cubin", "ltoir"])
def test_parts_link_into_a_cubin(target):
    parts = relocatable(CALLER, target), relocatable(CALLEE, target)
    code = link(*parts, name="whole", link_time_optimization=target == "ltoir")
    assert (code.code[:4], code.code_type, code.name) == (b"\x7fELF", "cubin", "whole")
    assert b"apply_c" in code.code


def test_lto_inlines_across_parts():
    parts = relocatable(CALLER, "ltoir"), relocatable(CALLEE, "ltoir")
    text = link(*parts, target="ptx", link_time_optimization=True, ptx=True).code
    assert b".entry apply_c" in text
    assert b"call" not in text


@pytest.mark.extension
def test_names_and_types_survive_lto_and_pickling():
    parts = relocatable(CALLER, "ltoir", ["apply<float>"]), relocatable(CALLEE, "ltoir")
    code = pickle.loads(pickle.dumps(link(*parts, link_time_optimization=True)))
    assert code.kernel_names == ["apply<float>", "apply_c"]
    assert str(code._signature("apply_c", (8, 4))) == "apply_c(float*, float)"


@pytest.mark.toolkit(12, 9)
def test_an_unresolved_external_is_a_link_error_that_names_it():
    linker = Linker(relocatable(CALLER, "ptx"), options=LinkerOptions(arch=ARCH))
    with pytest.raises(nvjitlink.nvJitLinkError, match="_Z5twicef"):
        linker.link("cubin")
    assert "_Z5twicef" in linker.get_error_log()


@pytest.mark.extension
@pytest.mark.parametrize("target", ["cubin", "ptx"])
def test_a_duplicate_symbol_names_both_inputs_even_after_lto(capfd, target):
    link(relocatable(SCALE, "ltoir"), link_time_optimization=True)
    code, load, message = relocatable(SCALE, target).code, getattr(ObjectCode, f"from_{target}"), ""
    try:
        link(load(code, name="the first"), load(code, name="the other"))
    except nvjitlink.nvJitLinkError as error:  # Some releases only print it.
        message = str(error)
    assert "in 'the other', first defined in 'the first'" in message + capfd.readouterr().err


@pytest.mark.extension
@pytest.mark.parametrize("target", ["cubin", "ptx"])
def test_a_link_may_be_finished_or_closed_on_another_thread(target):
    parts = relocatable(CALLER, target), relocatable(CALLEE, target)
    before = set(threading.enumerate())
    for _ in range(3):
        finished, closed = (Linker(*parts, options={"arch": ARCH}) for _ in range(2))
        with ThreadPoolExecutor(1) as other:
            assert other.submit(finished.link, "cubin").result().kernel_names == ["apply_c"]
            other.submit(closed.close).result()
    del finished
    link(relocatable(SCALE, "ltoir"), link_time_optimization=True)  # This ends the spare thread, and leaves none.
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.extension
def test_only_a_clean_link_leaves_its_thread_to_the_next_of_its_kind():
    script = """
        from contextlib import suppress
        from cuda.bindings.nvjitlink import nvJitLinkError
        from cuda.core import Linker, Program

        def thread_of(body, target="ptx", **options):
            source = "__device__ void missing(); __global__ void k() { %s }" % body
            code = Program(source, options={"arch": "sm_90", "relocatable_device_code": True}).compile(target)
            linker = Linker(code, options={"arch": "sm_90", **options})
            with suppress(nvJitLinkError):
                linker.link("cubin")
            return linker._open()._thread

        threads = [thread_of(body) for body in ("", "", "missing();", "")] + [thread_of("", lineinfo=True)]
        threads += [thread_of("", "ltoir", link_time_optimization=True) for _ in range(2)]
        print([threads.index(thread) for thread in threads])
    """
    assert run_script(script).stdout == "[0, 0, 0, 3, 4, 5, 6]\n"


def test_a_link_can_follow_one_whose_cubin_was_refused():
    script = """
        import faulthandler
        from cuda.bindings.nvjitlink import nvJitLinkError
        from cuda.core import Linker, LinkerOptions, Program, ProgramOptions

        faulthandler.dump_traceback_later(30, exit=True)
        for arch in ("sm_86", "sm_80", "sm_86", "sm_80"):
            options = ProgramOptions(arch=arch, relocatable_device_code=True)
            code = Program("__global__ void k() {}", "c++", options).compile("cubin")
            try:
                print(Linker(code, options=LinkerOptions(arch="sm_80")).link("cubin").code_type)
            except nvJitLinkError:
                print("refused")
    """
    assert run_script(script).stdout.split() == ["refused", "cubin"] * 2


@pytest.mark.extension
def test_a_cubin_of_another_generation_never_reaches_nvjitlink():
    with pytest.raises(nvjitlink.nvJitLinkError, match="is for sm_80, and cannot be linked for sm_90"):
        link(program(SCALE, arch="sm_80", relocatable_device_code=True).compile("cubin"))


def test_logs_of_a_finished_link_outlive_close():
    linker = Linker(relocatable(SCALE, "ptx"), options={"arch": ARCH, "verbose": True, "no_cache": True})
    assert linker.handle
    linker.link("cubin")
    linker.close()
    assert (linker.is_closed, linker.handle, linker.get_error_log()) == (True, 0, "")
    assert "scale" in linker.get_info_log()
    with pytest.raises(RuntimeError, match="closed"):
        linker.link("cubin")


def test_bad_requests_are_refused():
    code = relocatable(SCALE, "ptx")
    with pytest.raises(ValueError, match="one ObjectCode"):
        Linker()
    with pytest.raises(TypeError, match="ObjectCode"):
        Linker(code.code)
    for target, options in [("elf", {}), ("ltoir", {}), ("ltoir", {"link_time_optimization": True})]:
        with pytest.raises(ValueError, match=r"(?i)elf|ltoir"):
            link(code, target=target, **options)
    with pytest.raises(nvjitlink.nvJitLinkError):
        link(code, target="ptx")
    with pytest.raises(nvjitlink.nvJitLinkError, match=r"missing\.cubin"):
        link(ObjectCode.from_cubin("missing.cubin"))


@pytest.mark.extension
def test_a_truncated_input_never_reaches_the_linker():
    with pytest.raises(nvjitlink.nvJitLinkError, match="truncated"):
        link(ObjectCode.from_cubin(relocatable(SCALE, "cubin").code[:-100]))


@pytest.mark.extension
@pytest.mark.toolkit(12, 9)
def test_a_finished_cubin_is_not_left_out_silently(recwarn):
    assert link(relocatable(SCALE, "cubin")).kernel_names == ["scale"]
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="relocatable_device_code"):
        assert link(program(SCALE).compile()).kernel_names == []


def test_links_can_be_finished_later():
    if nvjitlink.version() < (13, 3):
        pytest.skip("needs nvJitLink 13.3")
    partial = link(relocatable(CALLER, "cubin"), incremental=True)
    assert b"apply_c" in link(partial, relocatable(CALLEE, "cubin")).code
    joined = link(
        relocatable(CALLER, "ltoir"), relocatable(CALLEE, "ltoir"), target="ltoir", link_time_optimization=True
    )
    assert b"apply_c" in link(joined, link_time_optimization=True).code


@pytest.mark.toolkit(13, 0)
def test_fatbins_objects_and_libraries_link(tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc") or pytest.skip("needs nvcc")
    (tmp_path / "twice.cu").write_text(CALLEE)
    for command in ([nvcc, f"-arch={ARCH}", "-dc", "--keep", "twice.cu"], ["ar", "rc", "twice.a", "twice.o"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    for loader, name in [("fatbin", "twice.fatbin"), ("object", "twice.o"), ("library", "twice.a")]:
        for module in (str(tmp_path / name), (tmp_path / name).read_bytes()):
            part = getattr(ObjectCode, f"from_{loader}")(module)
            assert part.code_type == loader
            assert b"_Z5twicef" in link(relocatable(CALLER, "cubin"), part).code


@pytest.mark.extension
def test_the_drivers_linker_names_the_options_that_it_ignores(monkeypatch):
    code = relocatable(SCALE, "ptx")
    monkeypatch.setattr("cuda.core._compiler.backends.link_backends.has_nvjitlink", lambda: False)
    for name in ("ftz", "prec_div", "prec_sqrt", "fma", "kernels_used", "variables_used", "optimize_unused_variables"):
        with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning, match=f"ignores {name}"):
            link(code, **{name: "scale" if name.endswith("_used") else True})


@pytest.mark.extension
def test_the_drivers_linker_refuses_options_that_it_lacks(monkeypatch):
    code = relocatable(SCALE, "ptx")
    assert Linker.which_backend() == "nvJitLink"
    monkeypatch.setattr("cuda.core._compiler.backends.link_backends.has_nvjitlink", lambda: False)
    assert Linker.which_backend() == "driver"
    with pytest.raises(ValueError, match="link_time_optimization needs nvJitLink"):
        link(code, link_time_optimization=True)


@pytest.mark.extension
@pytest.mark.toolkit(12, 9)
def test_the_log_of_a_failed_link_lasts_until_close():
    linker = Linker(relocatable(CALLER, "ptx"), options={"arch": ARCH})
    assert linker.get_error_log() == ""
    with pytest.raises(nvjitlink.nvJitLinkError):
        linker.link("cubin")
    assert "ndefined" in linker.get_error_log()
    linker.close()
    assert linker.handle == 0
    with pytest.raises(RuntimeError, match="closed"):
        linker.get_error_log()


@pytest.mark.extension
@pytest.mark.toolkit(12, 9)
def test_the_warning_about_a_finished_cubin_points_to_the_caller():
    with pytest.warns(RuntimeWarning, match="finished cubin") as caught:
        Linker(program(SCALE).compile("cubin"), options={"arch": ARCH})
    assert caught[0].filename == __file__


@pytest.mark.extension
def test_a_subclass_may_try_its_constructor_again():
    class Patient(Linker):
        def __init__(self, code):
            with pytest.raises(TypeError, match="fast"):
                super().__init__(code, options={"fast": True})
            super().__init__(code, options={"arch": ARCH})

    assert Patient(program(SCALE).compile("ptx")).link("cubin").kernel_names == ["scale"]
