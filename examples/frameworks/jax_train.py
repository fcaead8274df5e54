"""JAX: gpulaunch --nodes 2 jax_train.py"""

import os

import jax
import jax.numpy as jnp

# gpulaunch sets the coordinator's address and this worker's GPU. JAX has no variables for these two.
jax.distributed.initialize(num_processes=int(os.environ["WORLD_SIZE"]), process_id=int(os.environ["RANK"]))


def loss(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    return jnp.square(inputs @ weights - inputs.sum(1)).mean()


def step(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    return weights - 0.1 * jax.lax.pmean(jax.grad(loss)(weights, inputs), "workers")


devices = jax.local_device_count()
weights = jnp.zeros((devices, 4))
parallel_step = jax.pmap(step, axis_name="workers")
for key in jax.random.split(jax.random.key(jax.process_index()), 60):
    weights = parallel_step(weights, jax.random.normal(key, (devices, 16, 4)))

print(f"rank {jax.process_index()} of {jax.process_count()}: weight {weights.addressable_data(0).mean():.2f}")
