"""Compile a kernel once, and ship it to dask.distributed workers, which integrate 4 / (1 + x^2) to find pi."""

import argparse
import math

import numpy as np
from distributed import Client, LocalCluster, get_worker

from cuda.core import Device, LaunchConfig, Program, launch

SOURCE = """
__global__ void integrate(double start, double step, int steps, double* total) {
    double sum = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < steps; i += gridDim.x * blockDim.x) {
        double x = start + (i + 0.5) * step;
        sum += 4 / (1 + x * x);
    }
    atomicAdd(total, sum * step);
}"""
PARTS, STEPS = 8, 1 << 22


def integrate_part(kernel, part):
    # A LocalCluster numbers its workers. On a cluster, CUDA_VISIBLE_DEVICES gives each worker its GPU.
    devices, name = Device.get_all_devices(), get_worker().name
    device = devices[name % len(devices) if isinstance(name, int) else 0]
    with device.create_stream() as stream:
        total = device.to_device(np.zeros(1), stream=stream)
        launch(stream, LaunchConfig(grid=128, block=256), kernel, part / PARTS, 1 / (PARTS * STEPS), STEPS, total)
        return total.to_numpy(stream=stream)[0], name


def run(client):
    kernel = Program(SOURCE).compile().get_kernel("integrate")
    workers = list(client.nthreads())
    if not workers:
        raise SystemExit("The scheduler has no workers.")
    # A Kernel pickles as its code and name. The parts are dealt out only so that even this small job uses every worker.
    futures = [
        client.submit(integrate_part, kernel, part, workers=[workers[part % len(workers)]], pure=False)
        for part in range(PARTS)
    ]
    areas, names = zip(*client.gather(futures), strict=True)
    np.testing.assert_allclose(sum(areas), math.pi, rtol=1e-10)
    print(f"{len(set(names))} workers found pi = {sum(areas):.10f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduler", nargs="?", help="a scheduler's address; by default two local workers are started")
    if address := parser.parse_args().scheduler:
        with Client(address) as client:
            run(client)
    else:
        # Dask serves health checks over HTTP even without a dashboard, by default on every interface.
        private = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with (
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=private
            ) as cluster,
            Client(cluster) as client,
        ):
            run(client)
