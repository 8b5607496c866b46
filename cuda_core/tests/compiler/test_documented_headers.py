"""Every header that the manual, the README or `info` names compiles, unless it is named as one that does not."""

import re
from pathlib import Path

import pytest

from compiler.samples import program
from cuda.core import NVRTCError

pytestmark = pytest.mark.extension

DOCS = Path(__file__).parents[2] / "docs"
# The manual names these as headers that NVRTC cannot have.
REFUSED = {"iostream", "cub/cub.cuh", "cupy/complex.cuh"}
# These need a wheel that is no dependency.
OPTIONAL = {"curand_kernel.h"}


def documented():
    pages = [*DOCS.glob("*.md"), DOCS.parents[1] / "README.md", DOCS.parent / "README.md"]
    text = "\n".join(page.read_text("utf-8") for page in pages if page.exists())
    names = re.findall(r"(?:#include |`)<([\w./]+)>", text) + re.findall(r"`([\w/]+\.(?:h|cuh))`", text)
    table = re.search(r"^\| Stand-ins .*?\n\n", text, re.MULTILINE | re.DOTALL)[0]
    stand_ins = [name for row in table.splitlines()[2:-1] for name in re.findall(r"`(\w[\w.]*)`", row.split("|")[1])]
    first_row = re.findall(r"`c(\w+)`", table.splitlines()[2].split("|")[1])
    return sorted({*names, *stand_ins, *(f"{name}.h" for name in first_row)} - {"name"})


def listed_by_info():
    from cuda.core._cli import info

    return info._HEADERS


def test_the_search_finds_each_kind_of_mention():
    assert {"cuda_fp16.h", "cuda/std/complex", "cstdint", "stdint.h", "tuple", *REFUSED} <= set(documented())


@pytest.mark.parametrize("name", sorted(set(documented()) - REFUSED - OPTIONAL))
def test_a_header_in_the_manual_compiles(name):
    assert program(f"#include <{name}>\n__global__ void k() {{}}").compile().kernel_names.count("k") == 1


def test_the_headers_that_info_lists_compile():
    for name in listed_by_info():
        assert "k" in program(f"#include <{name}>\n__global__ void k() {{}}").compile().kernel_names


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_a_header_that_the_manual_rules_out_fails_and_is_not_advertised(name):
    with pytest.raises(NVRTCError):
        program(f"#include <{name}>", compiler="nvrtc").compile()
    assert name not in (DOCS.parents[1] / "README.md").read_text("utf-8")


def test_curand_compiles_or_its_wheel_is_named():
    source = """#include <curand_kernel.h>
    __global__ void k(float* x) { curandState state; curand_init(1, 2, 3, &state); *x = curand_normal(&state); }"""
    try:
        outcome = program(source).compile().kernel_names
    except NVRTCError as error:
        outcome = str(error)
    assert outcome == ["k"] or 'pip install "cuda-toolkit[curand]' in outcome
