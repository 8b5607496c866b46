"""What compiled code says about its kernels' parameters, and how that passes through a link."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cuda.core._code import images, ptx, type_record
from cuda.core._code.mangling import demangle, stable
from cuda.core._code.signature import Signature, describe
from cuda.core._code.type_record import Facts, KernelFacts


def read(image: bytes, record: str = "") -> Facts:
    """Return the facts in a prepared image, and in the record that came beside it."""
    if images.is_fatbin(image):
        facts = merge(read(part) for part in images.parts(image) if images.is_cubin(part))
    else:
        facts = _declared(image) | type_record.extract(image)
    return facts | type_record.decode(record.encode("ascii", "replace"))


def of_ptx(image: bytes) -> Facts:
    """Return the facts that the declarations in PTX give."""
    return {symbol: KernelFacts(tuple(kinds)) for symbol, kinds in ptx.parameter_kinds(image).items()}


def _declared(image: bytes) -> Facts:
    """Return the facts that a cubin or PTX gives without a record. A cubin gives only its kernels' symbols."""
    return dict.fromkeys(images.kernel_symbols(image) or (), KernelFacts()) if images.is_cubin(image) else of_ptx(image)


def merge(parts: Iterable[Facts]) -> Facts:
    """Join the facts of a link's inputs or of a fatbin's images.

    If two kernels of one name disagree, their facts are dropped, because nothing says which of them will be used.
    """
    versions: defaultdict[str, set[KernelFacts]] = defaultdict(set)
    for part in parts:
        for symbol, known in part.items():
            versions[symbol].add(known)
    merged = {}
    for symbol, choices in versions.items():
        kinds, answers = map(set, zip(*choices, strict=True))
        if symbol.startswith("_Z"):  # A mangled name fixes the types, so each version can fill the others' gaps.
            kinds, answers = kinds - {None} or {None}, answers - {None} or {None}
        # Compilers for different architectures declare the same types with different kinds.
        is_one = len(answers) == 1 and (len(kinds) == 1 or None not in answers)
        merged[symbol] = KernelFacts(kinds.pop() if len(kinds) == 1 else None, *answers) if is_one else KernelFacts()
    return merged


def attach(code: bytes, code_type: str, facts: Facts) -> tuple[bytes, str]:
    """Return code with the facts of its kernels inside, or else the code and a record to keep beside it."""
    if code_type == "ltoir":  # nvJitLink refuses LTO IR with any bytes added.
        return code, type_record.encode(facts).decode()
    if not facts:
        return code, ""
    # The kernels of LTO code were listed by a separate compile, which may have named unnamed namespaces differently.
    renamed = merge({stable(symbol): known} for symbol, known in facts.items())
    kernels = {}
    for symbol, own in _declared(code).items():
        known = facts.get(symbol) or renamed.get(stable(symbol), own)
        kernels[symbol] = KernelFacts(own.kinds or known.kinds, known.answer)
    return type_record.embed(code, kernels), ""


def signature(facts: Facts, symbol: str, sizes: Sequence[int]) -> Signature | None:
    """Describe a kernel whose parameters, according to the driver, have these sizes."""
    function, (kinds, answer) = demangle(symbol), facts.get(symbol, KernelFacts())
    if answer and len(answer.sizes) == len(sizes) and all(n in (0, sizes[i]) for i, n in enumerate(answer.sizes)):
        known = kinds if kinds and len(kinds) == len(sizes) else ["unknown"] * len(sizes)
        pairs = zip(answer.parameters, known, strict=True)
        parameters = tuple(each._replace(kind=kind) if each.kind == "unknown" else each for each, kind in pairs)
        return Signature(function.full_name, parameters, answer.is_partial)
    return describe(function.full_name, sizes, kinds, function.parameters)


def spellings(facts: Facts, symbol: str) -> list[str] | None:
    """Return the names of a kernel's parameter types, without asking the driver. None if they are not known."""
    answer = facts.get(symbol, KernelFacts()).answer
    types = answer.parameters if answer else demangle(symbol).parameters
    return None if types is None else [each.spelling for each in types]
