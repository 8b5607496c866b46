"""The C++ types that take an array with its shape: `cuda_core::Array`, `cuda::std::mdspan` and `cuda::std::span`."""

from typing import NamedTuple

from cuda.core._code.elements import element_of
from cuda.core._code.mangling import Type

MAX_RANK = 64
DYNAMIC = -1
# "any" is Array's, and "span" is a span's. The others are mdspan's.
LAYOUTS = ("any", "span", "right", "left", "stride")

_DYNAMIC_EXTENT = str((1 << 64) - 1)
_SIZE_T = "uint64"


class Shape(NamedTuple):
    """What such a type asks of an array. `index_type` is the dtype of its extents, which are fixed or `DYNAMIC`."""

    layout: str
    index_type: str
    extents: tuple[int, ...]

    def is_valid(self) -> bool:
        """Whether the layout, the index type and the extents are ones that a launch can fill in."""
        is_index = self.index_type.removeprefix("u") in ("int8", "int16", "int32", "int64")
        fits = len(self.extents) <= MAX_RANK and all(DYNAMIC <= extent < 1 << 63 for extent in self.extents)
        return self.layout in LAYOUTS and is_index and fits

    def has_size(self, size: int) -> bool:
        """Whether that is a pointer, the dynamic extents, and all the strides if the layout leaves them open."""
        rank = len(self.extents)
        if self.layout == "any":
            return size == 8 * (2 * rank + 3)
        numbers = self.extents.count(DYNAMIC) + rank * (self.layout == "stride")
        if not numbers and self.layout != "span":
            return size in (8, 16)  # In CUDA 12, empty members may take room after the pointer.
        return size == 8 + -(-numbers * int(self.index_type.lstrip("uint")) // 64) * 8


class Shaped(NamedTuple):
    spelling: str  # As a user would write it, without the defaults that the mangling spells out.
    element: Type
    shape: Shape


def read(cpp: Type, size: int) -> Shaped | None:
    """Recognise one of these types. A parameter of another size has a layout that we do not know."""
    arguments = _arguments(cpp)
    try:
        match _template(cpp), arguments:
            case "cuda_core::Array", [element, rank] if 0 <= int(rank.spelling) <= MAX_RANK:
                found = Shaped(cpp.bare, element, Shape("any", "int64", (DYNAMIC,) * int(rank.spelling)))
            case "cuda::std::span", [element, extent]:
                spelling = cpp.bare.replace(f", {_DYNAMIC_EXTENT}>", ">")
                found = Shaped(spelling, element, Shape("span", _SIZE_T, (_extent(extent),)))
            case "cuda::std::mdspan", [element, extents, layout, accessor]:
                found = _mdspan(element, extents, layout, accessor)
            case _:
                return None
    except ValueError:
        return None
    return found if found.shape.is_valid() and found.shape.has_size(size) and not found.element.is_opaque else None


def _mdspan(element: Type, extents: Type, layout: Type, accessor: Type) -> Shaped:
    index, *sizes = _arguments(extents)
    order, number = layout.bare.removeprefix("cuda::std::layout_"), element_of(index)
    is_plain = _template(extents) == "cuda::std::extents" and _template(accessor) == "cuda::std::default_accessor"
    if not is_plain or order not in LAYOUTS[2:] or number is None:
        raise ValueError
    shape = Shape(order, str(number.scalar), tuple(map(_extent, sizes)))
    spelt = extents.bare.replace(_DYNAMIC_EXTENT, "cuda::std::dynamic_extent")
    if set(shape.extents) == {DYNAMIC}:
        spelt = f"cuda::std::dextents<{index.spelling}, {len(sizes)}>"
    parts = [element.spelling, spelt, *([] if order == "right" else [layout.bare])]
    return Shaped(f"cuda::std::mdspan<{', '.join(parts)}>", element, shape)


def _template(cpp: Type) -> str:
    return "" if cpp.is_opaque or cpp.is_local else cpp.bare.partition("<")[0]


def _arguments(cpp: Type) -> list[Type]:
    return [item for each in cpp.arguments or () for item in ([each] if each.pack is None else each.pack)]


def _extent(value: Type) -> int:
    return DYNAMIC if value.spelling == _DYNAMIC_EXTENT else int(value.spelling)
