"""Records evaluation and prediction, for a later comparison with another run."""
