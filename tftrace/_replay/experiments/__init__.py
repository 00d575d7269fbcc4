"""One module for each kind of cause. Each asks the engine for runs, and reports what they show."""
