"""Load an `ObjectCode` into the driver, and explain why not."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from cuda.core._code import images, ptx
from cuda.core._code.object_code import ObjectCode
from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version

if TYPE_CHECKING:
    from cuda.core._code.library import Library

Module: TypeAlias = bytes | str | os.PathLike[str]  # Code, or the path of its file.

_INVALID_IMAGE, _NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION, _FILE_NOT_FOUND = 200, 209, 222, 301


class NeedsLinkingError(CUDAError, RuntimeError):
    """Code that only a linker can read was to be loaded."""


def read_image(code: ObjectCode) -> bytes:
    if code.code_type not in ("cubin", "ptx", "fatbin"):
        raise NeedsLinkingError(f'"{code.code_type}" code must be linked first: Linker(code, ...).link("cubin").')
    with _reading(code):
        return images.prepare(code._read(), code.code_type)


def kernel_symbols(code: ObjectCode) -> list[str] | None:
    image = code._image()
    with _reading(code):
        return images.kernel_symbols(image)


@contextlib.contextmanager
def _reading(code: ObjectCode) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"CUDA_ERROR_FILE_NOT_FOUND: cannot read {error.filename!r}: {error.strerror}."
        raise CUDAError(message, _FILE_NOT_FOUND) from None
    except ValueError as error:
        message = f"CUDA_ERROR_INVALID_IMAGE: cannot load {label(code)}: {str(error).rstrip('.')}."
        raise CUDAError(message, _INVALID_IMAGE) from None


def load(code: ObjectCode) -> "Library":
    from cuda.core._code.library import Library

    image = code._image()
    try:
        return Library(image)
    except CUDAError as error:
        raise explained(error, code) from None


def explained(error: CUDAError, code: ObjectCode) -> CUDAError:
    """Add the way out to a load error. The driver may put off loading until a kernel is asked for."""
    if error.code == _UNSUPPORTED_PTX_VERSION or "Unsupported .version" in str(error):
        major, minor = divmod(driver_version() // 10, 100)
        advice = (
            f"It is PTX {ptx.version(code._image()) or 'code'}, too new for this driver (CUDA {major}.{minor}). "
            'Compile to "cubin", or update the driver.'
        )
    elif error.code == _NO_BINARY_FOR_GPU:
        advice = "It was compiled for another architecture: leave out arch to compile for the current device."
    elif "unresolved" in str(error).lower() or "undefined" in str(error).lower():
        advice = "It refers to code defined elsewhere: link the parts with Linker."
    else:
        return error
    return CUDAError(f"{error}\nCannot load {label(code)}. {advice}", error.code)


def label(code: ObjectCode) -> str:
    name = code.name or (code.code if isinstance(code.code, str) else "")
    return f"the {code.code_type} {name!r}" if name else f"this {code.code_type}"
