"""Bring the state of an `ObjectCode` that an earlier release pickled up to date.

It belongs to the compiler because format 1 could hold source text in place of types.
"""

import contextlib
from typing import Any

from cuda.core._cache import dependencies
from cuda.core._code import type_record
from cuda.core._code.elements import element_of
from cuda.core._code.mangling import demangle
from cuda.core._code.signature import from_type
from cuda.core._code.type_record import Answer, Facts, KernelFacts
from cuda.core._compiler.backends.nvrtc_job import Job
from cuda.core._compiler.backends.nvrtc_session import Session
from cuda.core._compiler.probing import type_learning


def upgrade(state: tuple[Any, ...]) -> tuple[Any, ...]:
    if state[0] != 1:
        raise ValueError(f"This ObjectCode was pickled in format {state[0]!r}, which needs a newer cuda.core.")
    *fields, old = state[1:]
    facts: Facts = {}
    if old:
        facts = {symbol: KernelFacts(tuple(kinds)) for symbol, kinds in old["kinds"].items()}
        for symbol, mangled in old["types"].items():
            kinds = facts.get(symbol, KernelFacts()).kinds
            facts[symbol] = KernelFacts(kinds, _read_answer(mangled, kinds))
        for source in old["sources"]:
            # Without NVRTC, the kinds from the PTX are all that is left.
            with contextlib.suppress(RuntimeError):
                _compile_for_types(source, facts)
    return 2, *fields, type_record.encode(facts).decode()


def _read_answer(mangled: str, kinds: tuple[str, ...] | None) -> Answer | None:
    """Read a name whose template argument is the kernel's type. It gives no size for a struct or an enum."""
    types = next(((each.target or each).parameters for each in demangle(mangled).arguments), None)
    if types is None:
        return None
    sizes = [element.size if (element := element_of(each)) else 0 for each in types]
    parameters = map(from_type, types, [element_of(t.target or t) for t in types], kinds or ["unknown"] * len(types))
    return Answer(tuple(sizes), tuple(parameters), False)


def _compile_for_types(source: dict[str, Any], facts: Facts) -> None:
    """Format 1 left some types for later, and kept the source to find them in. Only the compiler can read that."""
    if dependencies.unchanged(source["files"]):
        session = Session(Job(source["name"], source["source"], source["flags"], source["headers"]))
        symbols = source["symbols"] or type_learning.list_kernels(session, source["lowered"])
        for symbol, answer in type_learning.ask(session, symbols, source["lowered"]).items():
            facts[symbol] = facts.get(symbol, KernelFacts())._replace(answer=answer)
