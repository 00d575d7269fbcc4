"""Why two models give other results. `table.py` has the order in which the causes are asked for."""
