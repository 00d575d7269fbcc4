"""Everything that reads or writes a log, or the saved calls beside it."""
