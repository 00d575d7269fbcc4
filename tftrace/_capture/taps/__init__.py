"""Takes gradients, updates and watched values out of eager code and of graphs, and turns them into events."""
