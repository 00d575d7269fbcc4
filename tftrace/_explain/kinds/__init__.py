"""One module for each kind of one-run finding. Each has `findings(run)`, and is found by being here."""
