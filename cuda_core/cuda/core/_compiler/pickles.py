"""The check on a pickled `ObjectCode`, so that damage shows when it is opened rather than at some later launch."""

from typing import Any

# A list or a dict of one item stands for any number of its like, and a set for any of its members.
_KINDS = {"unknown", "integer", "word", "pointer", "float32", "float64", "record"}
_SOURCE = {
    "name": str,
    "source": str,
    "flags": [str],
    "headers": {str: str},
    "files": [(str, [int], str | None)],
    "symbols": [str],
    "lowered": {str: str},
}
_FACTS = {"kinds": {str: [_KINDS]}, "types": {str: str}, "sources": [_SOURCE]}
_CODE_TYPES = {"cubin", "ptx", "ltoir", "fatbin", "object", "library"}
_STATE = (int, bytes | str, _CODE_TYPES, object, {str | bytes: str | bytes}, _FACTS)


def check(state: Any, newest: int) -> None:
    match state:
        case (int(version), *_) if version > newest:
            raise ValueError(f"This ObjectCode was pickled in format {version}, which needs a newer cuda.core.")
    if not _fits(state, _STATE):
        raise ValueError("This pickle of an ObjectCode is damaged.")


def _fits(value: Any, shape: Any) -> bool:
    if value is None and (shape is _FACTS or shape is _SOURCE["symbols"]):
        return True
    match shape, value:
        case set(), str():
            return value in shape
        case list(), list() | tuple():
            return all(_fits(item, shape[0]) for item in value)
        case tuple(), list() | tuple():
            return len(value) == len(shape) and all(map(_fits, value, shape))
        case dict(), dict() if len(shape) == 1:
            return _fits(list(value.items()), list(shape.items()))
        case dict(), dict():
            return value.keys() == shape.keys() and all(_fits(value[key], shape[key]) for key in shape)
    return not isinstance(shape, set | list | tuple | dict) and isinstance(value, shape)
