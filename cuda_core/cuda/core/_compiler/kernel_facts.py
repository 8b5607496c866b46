"""What an `ObjectCode` remembers about its kernels' parameters. It is plain data, so that it caches and pickles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from cuda.core._compiler import ptx
from cuda.core._compiler.mangling import Type, demangle
from cuda.core._compiler.signature import Signature, describe

_IDENTIFIER = re.compile(r"(?!_Z)[A-Za-z_]\w*", re.ASCII)


class Facts(TypedDict):
    kinds: dict[str, list[str]]  # By symbol, from PTX.
    types: dict[str, str]  # By symbol, from a type probe. Empty if the compiler was asked in vain.
    sources: list[dict[str, Any]]  # What a later probe has to compile.


def of_ptx(image: bytes) -> Facts:
    return Facts(kinds=ptx.parameter_kinds(image), types={}, sources=[])


def merge(parts: Iterable[Facts]) -> Facts:
    merged = Facts(kinds={}, types={}, sources=[])
    for part in parts:
        merged["kinds"] |= part["kinds"]
        merged["types"] |= {symbol: answer for symbol, answer in part["types"].items() if answer}
        merged["sources"] += part["sources"]
    return merged


def can_be_probed(symbol: str, lowered: Mapping[str, str]) -> bool:
    return bool(_IDENTIFIER.fullmatch(symbol)) or symbol in lowered.values()


def signature(facts: Facts, symbol: str, sizes: Sequence[int], pointees: bool) -> Signature | None:
    """Describe a kernel. The compiler runs again only for `pointees`, or if numbers could not be converted without."""
    result = _describe(facts, symbol, sizes)
    if sizes and symbol not in facts["types"] and (result is None or result.is_partial):
        kinds = [parameter.kind for parameter in result.parameters] if result else ["unknown"]
        may_take_half = ("record", 2) in zip(kinds, sizes, strict=False)
        if pointees or may_take_half or "unknown" in kinds:
            _probe(facts, symbol)
            result = _describe(facts, symbol, sizes)
    return result


def parameter_types(facts: Facts, symbol: str) -> list[Type] | None:
    """What the compiler said, or else what the symbol spells."""
    types = demangle(symbol).parameters
    for probed in demangle(facts["types"].get(symbol, "")).arguments:
        types = (probed.target or probed).parameters
    return types


def _describe(facts: Facts, symbol: str, sizes: Sequence[int]) -> Signature | None:
    return describe(demangle(symbol).full_name, sizes, facts["kinds"].get(symbol), parameter_types(facts, symbol))


def _probe(facts: Facts, symbol: str) -> None:
    for source in facts["sources"]:
        # One pass answers for all of a source's kernels. Those of LTO code are not known in advance.
        symbols = [symbol] if source["symbols"] is None else source["symbols"]
        if symbol in symbols and can_be_probed(symbol, source["lowered"]):
            from cuda.core._compiler.nvrtc import learn_types

            facts["types"] = facts["types"] | learn_types(source, symbols)
            if symbol in facts["types"]:
                return
    facts["types"] = facts["types"] | {symbol: ""}
