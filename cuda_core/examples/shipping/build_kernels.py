"""Compile kernels.cu into the package. Run it before building the wheel; it needs no GPU."""

from pathlib import Path

from cuda.core import Program

HERE = Path(__file__).parent
program = Program.from_file(HERE / "kernels.cu", options={"arch": ["sm_80", "sm_86", "sm_90"]})
code = program.compile("fatbin", ["leaky_relu<float>", "leaky_relu<__half>"])
(HERE / "shipped_kernels/kernels.fatbin").write_bytes(code.code)
