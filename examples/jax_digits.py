"""A small network in JAX, with Adam on the servers, or with optax in the worker and DiLoCo.

pip install optax
aps run --servers 2 --workers 2 -- python examples/jax_digits.py
aps run --workers 2 -- python examples/jax_digits.py --optax
"""

import sys

import digits
import jax
import numpy as np
import optax

import aps
import aps.jax

STEPS, BATCH = 800, 32


def logits(params, images):
    first, second = params
    return jax.nn.relu(images @ first["w"] + first["b"]) @ second["w"] + second["b"]


@jax.jit
@jax.grad
def gradient(params, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


@jax.jit
def update(params, state, grads):
    updates, state = adam.update(grads, state)
    return optax.apply_updates(params, updates), state


params = [
    {"w": jax.random.normal(jax.random.key(n), (64, n)) / 8, "b": np.zeros(n, np.float32)}
    for n in (64, 10)
]
adam = optax.adam(0.005)
if local := "--optax" in sys.argv:
    diloco = aps.DiLoCo(20, outer=aps.SGD(1.0))
    ps = aps.jax.attach(params, algorithm=diloco, consistency=aps.Sync())
else:
    ps = aps.jax.attach(params, aps.Adam(lr=0.005, betas=(0.5, 0.999)))

with ps:
    params, state = ps.params, adam.init(ps.params)
    while ps.steps_done < STEPS:
        random = np.random.default_rng([ps.rank, ps.steps_done])
        rows = random.integers(len(digits.TRAINING.labels), size=BATCH)
        grads = gradient(params, *(part[rows] for part in digits.TRAINING))
        if local:
            params, state = update(params, state, grads)
            params = ps.after_step(params)
        else:
            params = ps.step(grads)
    ps.barrier()
    if ps.rank == 0:
        images, labels = digits.HELD_OUT
        print(f"final accuracy {np.mean(logits(ps.params, images).argmax(1) == labels):.3f}")
