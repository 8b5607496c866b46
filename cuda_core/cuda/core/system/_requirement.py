"""A check for the NVML bindings, which only `cuda.core.system` needs."""

from cuda.bindings import __version__ as _installed

_NEEDED = {12: (12, 9, 8), 13: (13, 3, 1)}

_numbers = tuple(int(part) for part in _installed.split(".")[:3] if part.isdecimal())
if _numbers < (_needed := _NEEDED.get(_numbers[0], ())):
    raise ImportError(
        f"Monitoring through cuda.core.system needs a newer cuda-bindings than {_installed}: "
        f'pip install "cuda-bindings>={".".join(map(str, _needed))},<{_numbers[0] + 1}".'
    )
