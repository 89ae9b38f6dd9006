"""Protocol definitions and gRPC stubs of Triptych."""
