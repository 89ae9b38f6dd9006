"""Private. The `triptych` command."""
