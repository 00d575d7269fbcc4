"""Shows logs and reports as HTML that needs no script and no network."""
