"""The record of kernels' parameter types, and its place inside a cubin or PTX. docs/compiling.md has the format."""

import hashlib
import json
import re
from typing import Any, NamedTuple, TypeAlias

from cuda.core._code import images
from cuda.core._code.signature import KINDS, Parameter

MAX_RECORD = 16 << 20

_SECTION = b".cuda_core.types"
_HEADING = b"cuda.core types 1 "
_COMMENT = b"\n// " + _HEADING
_RECORD = re.compile(re.escape(_HEADING) + rb"([0-9a-f]{32}) (\{.*\})[\s\0]*+")
_LAYOUT = b" \t\r\n\0?" + bytes(range(128, 256))  # Loading PTX turns all but ASCII into question marks.
_FIELDS = (str, str, str | None, bool, str | None, int, bool, int, int, bool)


class Answer(NamedTuple):
    """What the compiler said of a kernel's parameters. A size is 0 where it did not say."""

    sizes: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    is_partial: bool


class Known(NamedTuple):
    """What is known of a kernel besides its symbol: the kinds in its PTX, and the compiler's answer."""

    kinds: tuple[str, ...] | None = None
    answer: Answer | None = None


Facts: TypeAlias = dict[str, Known]  # By symbol.


def encode(facts: Facts, code: bytes = b"") -> bytes:
    """Return a record that is valid only beside `code`. It is empty if there is nothing to say, or too much."""
    facts = {symbol: known for symbol, known in facts.items() if known != Known()}
    body = json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()
    return b"%s%s %s" % (_HEADING, _digest(code, body), body) if facts and len(body) <= MAX_RECORD else b""


def decode(record: bytes, code: bytes = b"") -> Facts:
    """Read a record. One that is damaged, of another version or about other code says nothing."""
    found = _RECORD.fullmatch(record) if len(record) <= MAX_RECORD + 256 else None
    if not found or found[1] != _digest(code, found[2]):
        return {}
    try:
        return {symbol: _known(*fields) for symbol, fields in json.loads(found[2]).items()}
    except (TypeError, ValueError, RecursionError):
        return {}


def embed(code: bytes, facts: Facts) -> bytes:
    """Put a record into a cubin or PTX."""
    if images.is_cubin(code):
        record = encode(facts, images.section_contents(code))
        return images.with_section(code, _SECTION, record) if record else code
    text = code.rstrip(b"\0")
    record = encode(facts, _instructions(text))
    return b"%s\n// %s\n%s" % (text, record, code[len(text) :]) if record else code


def extract(code: bytes) -> Facts:
    """Read the record of a cubin or PTX."""
    if images.is_cubin(code):
        section = images.added_section(code, _SECTION)
        return decode(*section) if section else {}
    text, comment, rest = code.rpartition(_COMMENT)
    return decode(_HEADING + rest, _instructions(text)) if comment else {}


def for_linking(code: bytes) -> bytes:
    """Hide a cubin's record, which a linker would copy into its output as dead weight."""
    return images.without_last_section(code) if images.is_cubin(code) and extract(code) else code


def _instructions(ptx: bytes) -> bytes:
    """Leave out what saving PTX as text, or giving it a heading, may change."""
    return re.sub(rb"//[^\n]*", b"", ptx).translate(None, _LAYOUT)


def _digest(code: bytes, body: bytes) -> bytes:
    return hashlib.sha256(code + body).hexdigest()[:32].encode()


def _known(kinds: Any, answer: Any) -> Known:
    if kinds is not None and not KINDS.issuperset(kinds := tuple(kinds)):
        raise ValueError
    if answer is None:
        return Known(kinds)
    sizes, rows, is_partial = answer
    parameters = tuple(Parameter(*row) for row in rows)
    for size, each in zip(sizes, parameters, strict=True):
        if not all(map(isinstance, each, _FIELDS)) or each.kind not in KINDS:
            raise ValueError
        if not all(0 <= number < 1 << 63 for number in (size, each.lanes, each.pointee_size, each.pointee_alignment)):
            raise ValueError
    return Known(kinds, Answer(tuple(sizes), parameters, bool(is_partial)))
