"""Tests each kind of cause in a module of its own, which asks the engine for runs and reports what they show."""
