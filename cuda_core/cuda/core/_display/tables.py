"""Devices, kernels and views as HTML tables. They set no colours, so they follow the notebook's theme."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from cuda.core._display import summaries

if TYPE_CHECKING:
    from cuda.core._code.kernel import Kernel
    from cuda.core._execution.device import Device
    from cuda.core._views.view import StridedMemoryView

_CELL = "text-align: left; padding: 0.25em 0.75em"


def device_table(device: Device) -> str:
    return _table(f"Device {device.device_id}: {device.name}", summaries.device_rows(device))


def kernel_table(kernel: Kernel) -> str:
    return _table(summaries.kernel_title(kernel), summaries.kernel_rows(kernel))


def view_table(view: StridedMemoryView) -> str:
    return _table(type(view).__name__, summaries.view_rows(view))


def _table(title: str, rows: summaries.Rows) -> str:
    body = "".join(
        f'<tr><th scope="row" style="{_CELL}; font-weight: normal; opacity: 0.7">{escape(label)}</th>'
        f'<td style="{_CELL}">{escape(text)}</td></tr>'
        for label, text in rows.items()
    )
    head = f'<tr><th colspan="2" style="{_CELL}; font-family: monospace">{escape(title)}</th></tr>'
    # The classes keep JupyterLab and Sphinx from reading text between dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
