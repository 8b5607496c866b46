"""Check what a wheel or an sdist holds: `audit.py FILE`. It prints each fault, and fails if there is one."""

import io
import re
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

SOURCE = Path(__file__).resolve().parent.parent / "cuda_core"
LARGEST_WHEEL = 4_000_000  # Debug symbols or a bundled library would take it far past this.
HEADERS = "core/_compiler/headers/include"
# Nothing of CUDA's: the driver is loaded at run time, which lets one wheel serve CUDA 12 and 13.
MAY_LINK = re.compile(r"(libc|libm|libdl|libpthread|libgcc_s|libstdc\+\+|ld-linux[\w-]*|runtime\.[\w-]+)\.so[.\d]*")
MAY_SHIP = re.compile(rf"cuda/core/.*\.(py|pyi|so|typed)|cuda/{HEADERS}/.*|[^/]*\.dist-info/.*")
TEST_CODE = re.compile(r"(^|/)(tests?|test_\w+\.py|conftest\.py|fake\w*|libcuda[.\w]*)(/|$)")


def sources(pattern: str) -> list[str]:
    return [str(path.relative_to(SOURCE)) for path in (SOURCE / "cuda").rglob(pattern) if path.is_file()]


def link_faults(name: str, library: bytes) -> Iterator[str]:
    for tag in ELFFile(io.BytesIO(library)).get_section_by_name(".dynamic").iter_tags():
        if hasattr(tag, "needed") and not MAY_LINK.fullmatch(tag.needed):
            yield f"{name} links to {tag.needed}"
        for folder in filter(None, (getattr(tag, "runpath", "") or getattr(tag, "rpath", "")).split(":")):
            if not folder.startswith("$ORIGIN"):
                yield f"{name} looks for libraries in {folder}"


def wheel_faults(path: Path) -> Iterator[str]:
    if path.stat().st_size > LARGEST_WHEEL:
        yield f"is larger than {LARGEST_WHEEL:,} bytes"
    wheel = zipfile.ZipFile(path)
    names = {re.sub(r"\.cpython-[\w-]+\.so$", ".so", name): name for name in wheel.namelist() if name[-1] != "/"}
    yield from (f"holds {name}" for name in names if TEST_CODE.search(name) or not MAY_SHIP.fullmatch(name))
    built = [name.replace(".pyx", suffix) for name in sources("*.pyx") for suffix in (".so", ".pyi")]
    needed = [*sources("*.py"), *built, *sources(f"{HEADERS}/**/*"), "cuda/core/py.typed"]
    yield from (f"lacks {name}" for name in needed if name not in names)
    for name in names.values():
        if name.endswith(".so"):
            yield from link_faults(name, wheel.read(name))


def sdist_faults(path: Path) -> Iterator[str]:
    """That nothing is missing shows when a wheel is built from it."""
    with tarfile.open(path) as sdist:
        yield from (f"holds {name}" for name in sdist.getnames() if TEST_CODE.search(name) or name.endswith(".so"))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    faults = list(wheel_faults(file) if file.suffix == ".whl" else sdist_faults(file))
    for line in faults or [f"is sound, and has {file.stat().st_size:,} bytes"]:
        print(file.name, line)
    sys.exit(bool(faults))
