"""A whole job: 200 conjugate-gradient iterations of five small kernels each, from the first launch to the answer."""

from pathlib import Path

import numpy as np

SOURCE = (Path(__file__).parent / "solver.cu").read_text()
KERNELS = ("start", "multiply", "dot", "advance", "turn")
N, DIAGONAL, ITERATIONS, PER_GRAPH = 1024, 2.01, 200, 20


class Solver:
    """The algorithm. A subclass gives its library's way to launch, to capture and to read the result."""

    def __init__(self, get_kernel, allocate):
        self.kernels = [get_kernel(name) for name in KERNELS]
        self.arrays = [allocate(size) for size in (N, N, N, N, 1, 1, 1)]
        for solve in (self.solve, self.solve_with_graph):
            x = solve()
            residual = DIAGONAL * x - np.append(0, x[:-1]) - np.append(x[1:], 0) - 1
            np.testing.assert_allclose(residual, 0, atol=1e-6)

    def steps(self, iterations):
        """Each launch of an even number of iterations, as its kernel and its arguments."""
        _, multiply, dot, advance, turn = self.kernels
        x, r, p, q, rr, next_rr, pq = self.arrays
        for _ in range(iterations):
            yield multiply, (p, q)
            yield dot, (p, q, pq)
            yield advance, (x, r, p, q, rr, pq)
            yield dot, (r, r, next_rr)
            yield turn, (p, r, next_rr, rr)
            rr, next_rr = next_rr, rr

    def start(self):
        start, _, dot, _, _ = self.kernels
        x, r, p, _, rr, _, _ = self.arrays
        self.run([(start, (x, r, p)), (dot, (r, r, rr))], self.stream)

    def solve(self):
        self.start()
        self.run(self.steps(ITERATIONS), self.stream)
        return self.read(self.arrays[0])

    def solve_with_graph(self):
        self.start()
        graph = self.capture(self.steps(PER_GRAPH))
        for _ in range(ITERATIONS // PER_GRAPH):
            graph.launch(self.stream)
        return self.read(self.arrays[0])


class CoreSolver(Solver):
    def __init__(self, core):
        from cuda.core import LegacyPinnedMemoryResource

        self.core, self.stream, self.config = core, core.stream, core.LaunchConfig(grid=1, block=N)
        self.host = LegacyPinnedMemoryResource().allocate(8 * N)
        self.result = np.from_dlpack(self.host).view("f8")
        super().__init__(core.compile(SOURCE).get_kernel, lambda n: core.device.allocate(8 * n, stream=self.stream))

    def run(self, steps, stream):
        launch, config = self.core.launch, self.config
        for kernel, arguments in steps:
            launch(stream, config, kernel, *arguments)

    def capture(self, steps):
        builder = self.core.device.create_graph_builder().begin_building()
        self.run(steps, builder)
        return builder.end_building().complete()

    def read(self, buffer):
        buffer.copy_to(self.host, stream=self.stream)
        self.stream.sync()
        return self.result.copy()


class CuPySolver(Solver):
    def __init__(self, cupy):
        self.stream = cupy.cuda.get_current_stream()
        super().__init__(cupy.RawModule(code=SOURCE).get_function, cupy.empty)

    def run(self, steps, stream):
        for kernel, arguments in steps:
            kernel((1,), (N,), arguments)

    def capture(self, steps):
        self.stream.begin_capture()
        self.run(steps, self.stream)
        return self.stream.end_capture()

    def read(self, array):
        return array.get()
