"""`aps demo`: a small neural network in NumPy, trained on handwritten digits."""
