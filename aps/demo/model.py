"""The data, and a network with one hidden layer. Nothing here knows about aps."""

from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PIXELS, HIDDEN, DIGITS = 64, 128, 10
HELD_OUT = 360

Array = NDArray[Any]
Weights = dict[str, Array]


class Examples(NamedTuple):
    images: Array
    labels: Array


def load_digits() -> tuple[Examples, Examples]:
    """The training set and the held-out set, always split the same way."""
    with resources.as_file(resources.files("aps.demo") / "digits.csv.gz") as path:
        rows = np.random.default_rng(0).permutation(np.loadtxt(path, np.float32, delimiter=","))
    images, labels = rows[:, :PIXELS] / 16, rows[:, PIXELS].astype(int)
    return (
        Examples(images[HELD_OUT:], labels[HELD_OUT:]),
        Examples(images[:HELD_OUT], labels[:HELD_OUT]),
    )


def new_weights(rng: np.random.Generator) -> Weights:
    return {
        "hidden.weight": rng.standard_normal((PIXELS, HIDDEN), np.float32) * (2 / PIXELS) ** 0.5,
        "hidden.bias": np.zeros(HIDDEN, np.float32),
        "output.weight": rng.standard_normal((HIDDEN, DIGITS), np.float32) * (1 / HIDDEN) ** 0.5,
        "output.bias": np.zeros(DIGITS, np.float32),
    }


def forward(weights: Weights, images: Array) -> tuple[Array, Array]:
    """The hidden layer, and each digit's log-probability."""
    hidden = np.maximum(images @ weights["hidden.weight"] + weights["hidden.bias"], 0)
    scores = hidden @ weights["output.weight"] + weights["output.bias"]
    return hidden, scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)


def backward(weights: Weights, images: Array, labels: Array, out: Weights) -> float:
    """Write the gradient of the mean cross-entropy into `out`, and return that loss."""
    hidden, log_probability = forward(weights, images)
    truth = np.eye(DIGITS, dtype=np.float32)[labels]
    by_score = (np.exp(log_probability) - truth) / len(labels)
    by_hidden = by_score @ weights["output.weight"].T * (hidden > 0)
    out["hidden.weight"][...] = images.T @ by_hidden
    out["hidden.bias"][...] = by_hidden.sum(axis=0)
    out["output.weight"][...] = hidden.T @ by_score
    out["output.bias"][...] = by_score.sum(axis=0)
    return -float((log_probability * truth).sum()) / len(labels)


def accuracy(weights: Weights, examples: Examples) -> float:
    return float(np.mean(forward(weights, examples.images)[1].argmax(axis=1) == examples.labels))
