"""Train a small JAX model with the RMSNorm of rms_norm.py, beside the same model in JAX's own operations."""

import jax
import jax.numpy as jnp
import numpy as np
from rms_norm import rms_norm

jax.config.update("jax_default_matmul_precision", "highest")


def train(norm):
    def loss(parameters, x):
        first, weight, last = parameters
        return jnp.mean((norm(jnp.tanh(x @ first), weight, 1e-6) @ last - x.mean(axis=1)) ** 2)

    def step(parameters, x):
        value, gradients = jax.value_and_grad(loss)(parameters, x)
        return jax.tree.map(lambda now, gradient: now - 0.02 * gradient, parameters, gradients), value

    normal = np.random.default_rng(0).standard_normal
    parameters = normal((16, 64), "f4") / 4, np.ones(64, "f4"), normal(64, "f4") / 8
    return jax.jit(lambda *arguments: jax.lax.scan(step, *arguments))(parameters, normal((20, 200, 16), "f4"))


ours = train(rms_norm)
theirs = train(lambda x, w, epsilon: x * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + epsilon) * w)
jax.tree.map(lambda found, wanted: np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5), ours, theirs)
print(f"The loss went from {ours[1][0]:.3f} to {ours[1][-1]:.3f}, as it does with JAX's own operations.")
