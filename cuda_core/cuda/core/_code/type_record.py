"""The record of kernels' parameter types, and its place inside a cubin or PTX. docs/compiling.md has the format."""

import hashlib
import json
import re
from typing import Any, NamedTuple, TypeAlias

from cuda.core._code import images
from cuda.core._code.shapes import Shape
from cuda.core._code.signature import KINDS, Parameter

MAX_RECORD = 16 << 20

_SECTION = b".cuda_core.types"
_HEADING = b"cuda.core types 1 "
_COMMENT = b"\n// " + _HEADING
_RECORD = re.compile(re.escape(_HEADING) + rb"([0-9a-f]{32}) (\{.*\})[\s\0]*+")
_BLANKS = b" \t\r\n\0?" + bytes(range(128, 256))  # Loading PTX turns all but ASCII into question marks.
_FIELD_TYPES = (str, str, str | None, bool, str | None, int, bool, int, int, tuple, bool | None, Shape | None)


class Answer(NamedTuple):
    """The types of a kernel's parameters, as the compiler gave them. A size is 0 where it gave none."""

    sizes: tuple[int, ...]
    parameters: tuple[Parameter, ...]
    is_partial: bool


class KernelFacts(NamedTuple):
    """What is known of a kernel besides its symbol.

    `kinds` has the kind of each parameter as PTX declares it, such as "float32". `answer` has their C++ types.
    """

    kinds: tuple[str, ...] | None = None
    answer: Answer | None = None


Facts: TypeAlias = dict[str, KernelFacts]  # The facts of each kernel in some code, by symbol.


def encode(facts: Facts, code: bytes = b"") -> bytes:
    """Return a record of `facts`, with a digest that ties it to `code`. It is empty if they are empty or too large."""
    facts = {symbol: known for symbol, known in facts.items() if known != KernelFacts()}
    body = json.dumps(facts, sort_keys=True, separators=(",", ":")).encode()
    return b"%s%s %s" % (_HEADING, _digest(code, body), body) if facts and len(body) <= MAX_RECORD else b""


def decode(record: bytes, code: bytes = b"") -> Facts:
    """Read a record. One that is damaged, of another version or tied to other code gives no facts."""
    found = _RECORD.fullmatch(record) if len(record) <= MAX_RECORD + 256 else None
    if not found or found[1] != _digest(code, found[2]):
        return {}
    try:
        return {symbol: _from_json(*fields) for symbol, fields in json.loads(found[2]).items()}
    except (TypeError, ValueError, OverflowError, RecursionError):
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
    """Hide a cubin's record, which a linker would otherwise copy into its output, where nothing reads it."""
    return images.without_last_section(code) if images.is_cubin(code) and extract(code) else code


def _instructions(ptx: bytes) -> bytes:
    """Return PTX without comments and white space, which may change when it is saved as text or given a heading."""
    return re.sub(rb"//[^\n]*", b"", ptx).translate(None, _BLANKS)


def _digest(code: bytes, body: bytes) -> bytes:
    return hashlib.sha256(code + body).hexdigest()[:32].encode()


def _from_json(kinds: Any, answer: Any) -> KernelFacts:
    """Build one kernel's facts from JSON. The launch path copies them into C structs, so each field is checked."""
    if kinds is not None and not KINDS.issuperset(kinds := tuple(kinds)):
        raise ValueError
    if answer is None:
        return KernelFacts(kinds)
    sizes, rows, is_partial = answer
    parameters = tuple(_with_tuples(Parameter(*row)) for row in rows)
    for size, each in zip(sizes, parameters, strict=True):
        if not all(map(isinstance, each, _FIELD_TYPES)) or each.kind not in KINDS:
            raise ValueError
        if not all(0 <= number < 1 << 63 for number in (size, each.lanes, each.pointee_size, each.pointee_alignment)):
            raise ValueError
        if (each.kind == "array") != bool(each.shape and each.shape.is_valid() and each.shape.has_size(size)):
            raise ValueError
    return KernelFacts(kinds, Answer(tuple(sizes), parameters, bool(is_partial)))


def _with_tuples(read: Parameter) -> Parameter:
    shape = None
    if read.shape is not None:
        layout, index, extents = read.shape
        shape = Shape(str(layout), str(index), tuple(map(int, extents)))
    return read._replace(members=tuple((int(offset), str(scalar)) for offset, scalar in read.members), shape=shape)
