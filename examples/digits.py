"""What the examples share: the demo's network and handwritten digits, in numbered batches.

Run alone, this trains in one process, which is the accuracy that the others should match.
"""

import numpy as np

from aps.demo import model  # stands in for your own model

TRAINING, HELD_OUT = model.load_digits()
EPOCHS, BATCH, LR = 40, 32, 0.3
BATCHES = len(TRAINING.labels) // BATCH  # per epoch


def network(seed=0):
    """New weights, and arrays for their gradient."""
    weights = model.new_weights(np.random.default_rng(seed))
    return weights, {name: np.zeros_like(array) for name, array in weights.items()}


def batch(epoch, number):
    """The rows of one batch. Every process shuffles an epoch alike."""
    order = np.random.default_rng(epoch).permutation(len(TRAINING.labels))
    return order[number * BATCH :][:BATCH]


def share(rank, workers):
    """One worker's batches of every epoch."""
    return [batch(e, number) for e in range(EPOCHS) for number in range(rank, BATCHES, workers)]


def backward(weights, rows, grad):
    return model.backward(weights, TRAINING.images[rows], TRAINING.labels[rows], out=grad)


def descend(weights, grad, lr=LR):
    for name in weights:
        weights[name] -= lr * grad[name]


def accuracy(weights):
    return model.accuracy(weights, HELD_OUT)


def conclude(weights):
    print(f"final accuracy {accuracy(weights):.3f}")


if __name__ == "__main__":
    weights, grad = network()
    for rows in share(0, 1):
        backward(weights, rows, grad)
        descend(weights, grad)
    conclude(weights)
