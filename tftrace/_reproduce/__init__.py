"""Cuts a finding down to a short script. `request.py` is the way in."""
