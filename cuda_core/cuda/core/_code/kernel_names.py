"""The names by which people ask for kernels. `lowered` maps the name expressions of a compile to their symbols."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence

from cuda.core._code.load_errors import not_found
from cuda.core._code.mangling import demangle

_MOST_LISTED = 8


def readable(symbols: Sequence[str], lowered: Mapping[str, str]) -> list[str]:
    """Give each kernel the plainest name that finds it and no other."""
    functions = [demangle(symbol) for symbol in symbols]
    uses = Counter(name for function in functions for name in {function.name, function.full_name})
    expressions = {symbol: expression for expression, symbol in lowered.items()}
    return sorted(
        expressions.get(symbol) or (function.full_name if uses[function.full_name] == 1 else symbol)
        for symbol, function in zip(symbols, functions, strict=True)
    )


def resolve(name: str, symbols: Sequence[str], lowered: Mapping[str, str]) -> str:
    """Return the one symbol that a C++ name means. Namespaces and template arguments can be left out."""
    functions = {symbol: demangle(symbol) for symbol in symbols}
    wanted = _normalized(name)
    spellings = [(_normalized(expression), symbol) for expression, symbol in lowered.items() if symbol in functions]
    spellings += [(_normalized(text), symbol) for symbol, f in functions.items() for text in (f.name, f.full_name)]
    matches = {symbol for text, symbol in spellings if text == wanted} or {
        symbol for text, symbol in spellings if text.endswith(f"::{wanted}")
    }
    if len(matches) == 1:
        return matches.pop()
    if matches:
        rows = [
            f"\n  {symbol}: {f.full_name}({', '.join(each.spelling for each in f.parameters or ())})"
            for symbol, f in functions.items()
            if symbol in matches
        ]
        problem = f"{name!r} could mean {len(rows)} kernels. Ask for one by its symbol:{''.join(rows[:_MOST_LISTED])}"
    else:
        names = readable(symbols, lowered)
        nearest = difflib.get_close_matches(name, names, _MOST_LISTED, cutoff=0.5 * (len(names) > _MOST_LISTED))
        problem = f"there is no kernel named {name!r}."
        if nearest:
            problem += f" Nearest: {', '.join(nearest)}."
        if "<" in name or not names:
            problem += " A template is compiled only for the instances in compile(name_expressions=[...])."
    raise not_found(problem)


def variable_symbol(name: str) -> str:
    """Mangle a variable's qualified name. A variable outside any namespace keeps its plain name."""
    parts = name.removeprefix("::").split("::")
    return parts[0] if len(parts) == 1 else f"_ZN{''.join(f'{len(part)}{part}' for part in parts)}E"


def _normalized(name: str) -> str:
    return "".join(name.split()).removeprefix("&").removeprefix("::")
