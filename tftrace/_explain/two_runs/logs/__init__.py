"""Reads two logs, and pairs their steps, variables, layers, rows and lines. Training and inference both build on it."""
