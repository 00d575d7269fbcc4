"""Replays the calls that were saved beside a log, with none of the user's code."""
