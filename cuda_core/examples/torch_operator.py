"""A PyTorch operator with a gradient, from two kernels that take tensors as they are."""

import torch

from cuda.core import LaunchConfig, Program, Stream, launch

SOURCE = """
__global__ void forward(const float* x, float* y, size_t n) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i < n) y[i] = x[i] / (1 + expf(-x[i]));
}

__global__ void backward(const float* x, const float* dy, float* dx, size_t n) {
    size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (i >= n) return;
    float s = 1 / (1 + expf(-x[i]));
    dx[i] = dy[i] * s * (1 + x[i] * (1 - s));
}"""
code = Program(SOURCE).compile()
forward, backward = code.get_kernel("forward"), code.get_kernel("backward")


def elementwise(kernel, *inputs):
    inputs = [tensor.detach().contiguous() for tensor in inputs]
    out = torch.empty_like(inputs[0])
    config = LaunchConfig(grid=out.numel() // 256 + 1, block=256)
    stream = Stream.from_handle(torch.cuda.current_stream(out.device).cuda_stream)
    launch(stream, config, kernel, *inputs, out, out.numel())
    return out


@torch.library.custom_op("example::silu", mutates_args=(), device_types="cuda")
def silu(x: torch.Tensor) -> torch.Tensor:
    return elementwise(forward, x)


@torch.library.custom_op("example::silu_gradient", mutates_args=(), device_types="cuda")
def silu_gradient(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    return elementwise(backward, x, dy)


# torch.compile traces with these instead of running the kernels.
silu.register_fake(lambda x: x.new_empty(x.shape))
silu_gradient.register_fake(lambda x, dy: x.new_empty(x.shape))
silu.register_autograd(
    lambda ctx, dy: silu_gradient(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

torch.manual_seed(0)
x = torch.randn(300, 70, device="cuda", requires_grad=True)
ours, theirs = silu(x), torch.nn.functional.silu(x)
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))
print("The operator and its gradient match torch's.")
