"""gRPC plumbing: channels, servers, replicas, keys, tenants and TLS, and errors on the wire."""
