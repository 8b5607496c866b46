"""Machine code as text."""

from pathlib import Path

from cuda.core._code import images
from cuda.core._support import tools


def disassemble(image: bytes, label: str) -> str:
    """The body of `ObjectCode.disassemble`, for a prepared image."""
    cubins = [part for part in (images.parts(image) if images.is_fatbin(image) else [image]) if images.is_cubin(part)]
    if not cubins:
        raise ValueError(f'There is no uncompressed machine code in {label}: compile or link it to "cubin".')
    if (program := tools.find("nvdisasm")) is None:
        raise RuntimeError("Disassembling needs nvdisasm: pip install nvidia-cuda-nvdisasm.")
    listings = []
    with tools.scratch_folder("cuda-core-sass-") as folder:
        for cubin in cubins:
            Path(folder, "code.cubin").write_bytes(cubin)
            status, text = tools.run([program, "--print-code", "--print-line-info", "code.cubin"], folder)
            if status:
                raise RuntimeError(f"nvdisasm could not read {label}:\n{text}".rstrip())
            listings.append(text)
    return "\n".join(listings)
