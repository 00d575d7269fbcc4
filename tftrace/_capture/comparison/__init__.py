"""Keeps what a later comparison with another run needs: weights, batches, flags and the shape of the loss."""
