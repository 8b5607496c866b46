"""Turn source as editors save it into the text that the compilers accept."""

import re

# webencodings detects neither UTF-32, nor UTF-16 without a byte-order mark. The zero bytes in their first character
# identify them.
_WIDE_STARTS = {
    "utf-32-le": re.compile(rb"(?:\xff\xfe|[^\0]\0)\0\0"),
    "utf-32-be": re.compile(rb"\0\0(?:\xfe\xff|\0[^\0])"),
    "utf-16-le": re.compile(rb"[^\0]\0[^\0]"),
    "utf-16-be": re.compile(rb"\0[^\0]"),
}
# Group 1 is a string or character literal, and group 2 is a raw string's delimiter. A comment sets neither.
COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*+|/\*.*?(?:\*/|\Z)|(R"([^\s(\\]{0,16})\(.*?(?:\)\2"|\Z)|"(?:\\.|[^"\\\n])*+"?|'\\?.')""",
    re.DOTALL,
)


def decode(data: bytes, name: str) -> str:
    """Return a file's text. UTF-16 and UTF-32 are decoded, and all else is taken for UTF-8.

    Bytes that are not valid UTF-8, as in a Latin-1 file, are kept as surrogates, so `encode` gives them back unchanged.
    """
    import webencodings

    wide = next((encoding for encoding, start in _WIDE_STARTS.items() if start.match(data)), None)
    try:
        text = data.decode(wide) if wide else webencodings.decode(data, "utf-8", "surrogateescape")[0]
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not valid {error.encoding.upper()} text: {error.reason}.") from None
    return clean(text, name)


def clean(text: str, name: str) -> str:
    """Drop byte-order marks and end-of-file marks, and end every line with a line feed."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\ufeff" in text:
        text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    text = text.rstrip("\0\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{name} has a NUL character in line {line}. It is binary, or UTF-16 read as UTF-8.")
    return text


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def encode_cpp(text: str) -> bytes:
    """Encode C++ that NVRTC will read from memory, where it takes the byte 0xFF for the end of the file."""

    def leave_raw_string(match: re.Match[str]) -> str:
        return match[0] if match[2] is None else match[0].replace("\udcff", f'){match[2]}" "\udcff" R"{match[2]}(')

    if "\udcff" in text:
        text = COMMENT_OR_LITERAL.sub(leave_raw_string, text).replace("\udcff", r"\377")
    return encode(text)


def from_c_string(data: bytes | bytearray) -> str:
    return data.rstrip(b"\0").decode("utf-8", "replace")


def without_comments(text: str) -> str:
    """Blank out C++ comments. Every other character keeps its offset."""
    return COMMENT_OR_LITERAL.sub(lambda match: match[1] or " " * len(match[0]), text)
