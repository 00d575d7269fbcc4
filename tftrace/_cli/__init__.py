"""The `tftrace` command."""
