"""The gRPC face of the service: the servicer, proto translation and admission control."""
