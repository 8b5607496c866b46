"""Turn source as editors save it into the text that the compilers accept."""

import codecs
import re

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*+|/\*.*?(?:\*/|\Z)|(R"([^\s(\\]{0,16})\(.*?(?:\)\2"|\Z)|"(?:\\.|[^"\\\n])*+"?|'\\?.')""",
    re.DOTALL,
)


def decode(data: bytes, name: str) -> str:
    """Read UTF-8, UTF-16 or UTF-32, and anything else as Latin-1."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None and data.count(0, 0, 256) * 3 > min(len(data), 256):
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise ValueError(f"{name} is not valid {encoding.upper()} text: {error.reason}.") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    return clean(text, name)


def clean(text: str, name: str) -> str:
    """Drop byte-order marks and end-of-file marks, and end every line with a line feed."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name} has a NUL character in line {line}. It is binary, or UTF-16 read as UTF-8.")
    return text


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_c_string(data: bytes | bytearray) -> str:
    return data.rstrip(b"\0").decode("utf-8", "replace")


def without_comments(text: str) -> str:
    """Blank out C++ comments. Every other character keeps its offset."""
    return COMMENT_OR_LITERAL.sub(lambda match: match[1] or " " * len(match[0]), text)
