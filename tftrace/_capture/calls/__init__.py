"""Records each call of a graph, and keeps the calls that a replay may need, in memory and on disk."""
