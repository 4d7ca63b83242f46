"""The `tftrt` command."""
