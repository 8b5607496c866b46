"""Tables and pictures."""

import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuda.core import LaunchConfig, Program, launch
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView
from support import compile_kernel

MARKUP = '<script>alert("&")</script>'
pytestmark = pytest.mark.extension


@pytest.fixture
def kernel(device):
    source = "template <class T> __global__ void __launch_bounds__(256) fill(T* x) { *x = 1; }"
    return Program(source).compile(name_expressions=["fill<int>"]).get_kernel("fill<int>")


def table(value):
    title, *rows = ([cell.text for cell in row] for row in ElementTree.fromstring(value._repr_html_()).iter("tr"))
    return title[0], dict(rows)


def picture(value):
    """Its lines of text, and its number of arrows."""
    root = ElementTree.fromstring(value._repr_svg_())
    return [text.text for text in root.findall(".//{*}text")], len(root.findall(".//*[@class='arrow']"))


def test_a_device_shows_its_facts(device):
    title, rows = table(device)
    assert (title, rows["UUID"]) == (f"Device 0: {device.name}", device.uuid)
    assert rows["Multiprocessors"].startswith(f"{device.properties.multiprocessor_count},")
    assert "GiB" in rows["Memory"]


def test_a_kernel_shows_its_signature_and_resources(kernel):
    title, rows = table(kernel)
    assert (title, rows["Registers"]) == ("fill<int>(int*)", f"{kernel.attributes.num_regs} per thread")
    assert re.search(r"100% with blocks of [\d, ]*256$", rows["Occupancy"])


def test_a_kernel_of_unknown_types_shows_their_sizes(device):
    assert table(compile_kernel('extern "C" __global__ void k(int*, int) {}', "k"))[0] == "k(<8 bytes>, <4 bytes>)"


def test_a_view_shows_its_layout(device, stream):
    rows = table(device.empty((64, 32), "f2", stream=stream)[:, ::2])[1]
    assert [*rows.values()][:4] == ["(64, 16)", "float16", "(32, 2) elements, not contiguous", "2 KiB"]
    assert rows["Memory"].startswith("device 0")


def test_a_field_name_stays_text():
    rows = table(StridedMemoryView.from_any_interface(np.zeros(2, [(MARKUP, "f4")]), -1))[1]
    assert MARKUP in rows["Dtype"]
    assert rows["Memory"].startswith("host")


def test_a_picture_has_every_node_and_edge(device, stream, kernel):
    a, b = (device.allocate(2048, stream=stream) for _ in range(2))
    definition = GraphDefinition()
    first = definition.memset(a, 7, 2048)
    first.join(first.launch(LaunchConfig(grid=(2, 3), block=32), kernel, a), first.memcpy(b, a, 1024))
    texts, arrows = picture(definition)
    assert {"2 KiB with 0x7", "fill<int>", "grid 2\u00d73, block 32", "copy", "1 KiB", "join"} <= set(texts)
    assert arrows == 5


def test_a_builder_shows_its_bodies_once_it_has_finished(device, stream, kernel):
    builder, x = device.create_graph_builder(), device.allocate(4, stream=stream)
    assert builder._repr_svg_() is None
    with builder.begin_building():
        with builder.while_loop(builder.create_condition(0)).begin_building() as body:
            launch(body, LaunchConfig(grid=1, block=1), kernel, x)
        assert builder._repr_svg_() is None
    assert picture(builder)[0] == ["while", "fill<int>", "grid 1, block 1"]
    builder.close()
    assert builder._repr_svg_() is None


def test_a_callback_name_stays_text(device):
    def callback():
        pass

    callback.__name__ = f"{MARKUP}\x01"
    definition = GraphDefinition()
    assert picture(definition) == (["empty"], 0)
    definition.callback(callback)
    assert picture(definition)[0][0] == f"{MARKUP}\ufffd"


def test_a_large_graph_says_how_much_is_left_out(device):
    node = definition = GraphDefinition()
    for _ in range(400):
        node = node.join()
    assert picture(definition) == (["join"] * 150 + ["250 more nodes"], 150)


@given(st.lists(st.tuples(st.integers(20, 300), st.integers(20, 200)), min_size=1, max_size=12), st.data())
def test_nodes_never_overlap_and_edges_point_down(sizes, data):
    from cuda.core._display.graph_layout import lay_out

    edges = [pair for pair in itertools.combinations(range(len(sizes)), 2) if data.draw(st.booleans())]
    layout = lay_out(sizes, edges)
    boxes = [(x, y, x + width, y + height) for (x, y), (width, height) in zip(layout.corners, sizes, strict=True)]
    assert all(
        left > -1e-6 and right < layout.size[0] + 1e-6 and end <= layout.size[1] for left, _, right, end in boxes
    )
    assert all(a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1] for a, b in itertools.combinations(boxes, 2))
    assert all(boxes[source][3] < boxes[target][1] for source, target in edges)
    assert sum(wire[-1] for wire in layout.wires) == len(edges)
