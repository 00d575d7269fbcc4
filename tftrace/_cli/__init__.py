"""Implements the `tftrace` command."""
