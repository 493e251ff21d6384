"""The benchmark's model in JAX: the gather, both passes and Adam in one jitted step."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workload import CLASSES, Workload, read_training_set

Tree = dict[str, Any]


def initial_weights(work: Workload) -> Tree:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.normal(0, 0.02, shape), jnp.float32)

    def linear(inputs: int, outputs: int) -> Tree:
        return {"weight": normal(inputs, outputs), "bias": jnp.zeros(outputs)}

    def norm() -> Tree:
        return {"weight": jnp.ones(work.width), "bias": jnp.zeros(work.width)}

    def block() -> Tree:
        return {
            "norm1": norm(),
            "qkv": linear(work.width, 3 * work.width),
            "proj": linear(work.width, work.width),
            "norm2": norm(),
            "fc1": linear(work.width, work.mlp),
            "fc2": linear(work.mlp, work.width),
        }

    return {
        "patches": linear(work.patch**2, work.width),
        "cls": normal(1, 1, work.width),
        "pos": normal(1, work.grid**2 + 1, work.width),
        "blocks": [block() for _ in range(work.depth)],
        "norm": norm(),
        "head": linear(work.width, CLASSES),
    }


def linear(layer: Tree, x: jax.Array) -> Any:
    return x @ layer["weight"] + layer["bias"]


def layer_norm(layer: Tree, x: jax.Array) -> Any:
    return jax.nn.standardize(x, epsilon=1e-6) * layer["weight"] + layer["bias"]


def logits(weights: Tree, images: jax.Array, work: Workload) -> Any:
    batch = len(images)
    squares = images.reshape(batch, work.grid, work.patch, work.grid, work.patch)
    x = linear(weights["patches"], squares.swapaxes(2, 3).reshape(batch, work.grid**2, -1))
    x = jnp.concatenate([jnp.tile(weights["cls"], (batch, 1, 1)), x], axis=1) + weights["pos"]
    for block in weights["blocks"]:
        qkv = linear(block["qkv"], layer_norm(block["norm1"], x))
        q, k, v = qkv.reshape(batch, x.shape[1], 3, work.heads, -1).transpose(2, 0, 3, 1, 4)
        attention = jax.nn.softmax(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5)
        x += linear(block["proj"], (attention @ v).swapaxes(1, 2).reshape(x.shape))
        hidden = linear(block["fc1"], layer_norm(block["norm2"], x))
        x += linear(block["fc2"], jax.nn.gelu(hidden, approximate=False))
    return linear(weights["head"], layer_norm(weights["norm"], x[:, 0]))


def epoch_seconds(work: Workload, data: Path) -> Iterator[float]:
    """Trains for as many epochs as are asked for, and yields the time of each."""
    images, labels = (jnp.asarray(array) for array in read_training_set(data))
    adam = optax.adam(1e-3)

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, images: jax.Array, labels: jax.Array, batch: Any) -> Any:
        def loss(weights: Tree) -> Any:
            scores = logits(weights, images[batch], work)
            return optax.softmax_cross_entropy_with_integer_labels(scores, labels[batch]).mean()

        weights, moments = state
        updates, moments = adam.update(jax.grad(loss)(weights), moments)
        return optax.apply_updates(weights, updates), moments

    weights = initial_weights(work)
    state = weights, adam.init(weights)
    random = np.random.default_rng(0)
    while True:
        start = time.perf_counter()
        order = random.permutation(len(labels)).astype(np.int32)
        for first in range(0, len(order), work.batch):
            state = step(state, images, labels, order[first : first + work.batch])
        jax.block_until_ready(state)
        yield time.perf_counter() - start
