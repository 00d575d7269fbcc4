"""Looks at each line of replayed Python before it runs: saves what it may change, or stops the run."""
