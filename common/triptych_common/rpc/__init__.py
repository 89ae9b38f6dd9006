"""gRPC plumbing: channels, servers, replicas, keys and TLS, and errors on the wire."""
