"""The errors of loading code, each with its way out. A `label` names the code, such as "the cubin 'a.cubin'"."""

from cuda.core._code import images, ptx
from cuda.core._driver.errors import CUDAError
from cuda.core._driver.runtime import driver_version
from cuda.core._execution.device import Device

_INVALID_IMAGE, _NO_BINARY_FOR_GPU, _UNSUPPORTED_PTX_VERSION, _FILE_NOT_FOUND, _NOT_FOUND = 200, 209, 222, 301, 500


class NeedsLinkingError(CUDAError, RuntimeError):
    """Code that only a linker can read was to be loaded."""


def not_found(problem: str) -> CUDAError:
    return CUDAError(f"CUDA_ERROR_NOT_FOUND: {problem}", _NOT_FOUND)


def unreadable(error: OSError | ValueError, label: str) -> CUDAError:
    """Turn a failure to read or parse code into the error that the driver would have given."""
    if isinstance(error, OSError):
        message = f"CUDA_ERROR_FILE_NOT_FOUND: cannot read {error.filename!r}: {error.strerror}."
        return CUDAError(message, _FILE_NOT_FOUND)
    return CUDAError(f"CUDA_ERROR_INVALID_IMAGE: cannot load {label}: {str(error).rstrip('.')}.", _INVALID_IMAGE)


def with_advice(error: CUDAError, label: str, image: bytes) -> CUDAError:
    """Add the likely cause to an error that the driver gave while it loaded `image`."""
    if error.code == _UNSUPPORTED_PTX_VERSION or "Unsupported .version" in str(error):
        major, minor = divmod(driver_version() // 10, 100)
        advice = (
            f"It is PTX {ptx.version(image) or 'code'}, too new for this driver (CUDA {major}.{minor}). "
            'Compile to "cubin", or update the driver.'
        )
    elif error.code == _NO_BINARY_FOR_GPU and images.is_fatbin(image):
        has = ", ".join(images.architectures(image)) or "nothing"
        advice = f"It has code for {has}, but this GPU is sm_{Device().arch}. Compile it again with that in arch."
    elif error.code == _NO_BINARY_FOR_GPU:
        advice = "It was compiled for another architecture: leave out arch to compile for the current device."
    elif "unresolved" in str(error).lower() or "undefined" in str(error).lower():
        advice = "It refers to code defined elsewhere: link the parts with Linker."
    else:
        return error
    return CUDAError(f"{error}\nCannot load {label}. {advice}", error.code)
