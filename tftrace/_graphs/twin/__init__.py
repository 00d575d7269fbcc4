"""Takes values out of a graph without editing it, by running a copy that returns more."""
