"""The stages of a training step, each of which can name a cause. `table.py` puts them in order."""
