"""JAX's arrays as the population, the seeds and the actions. Once started, JAX would stay in the tests' process."""

import jax.numpy as jnp

import envherd

with envherd.Evaluator("FrozenLake-v1", lambda action: lambda observation: action, 1) as evaluator:
    expected = evaluator.evaluate([1, 2], seed=[3, 4])
    assert evaluator.evaluate(jnp.array([1, 2]), seed=jnp.array([3, 4])).lengths.tolist() == expected.lengths.tolist()
