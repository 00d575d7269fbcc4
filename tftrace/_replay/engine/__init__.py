"""Runs witnesses in each mode, safely, and compares what they give. It knows no kind of finding."""
