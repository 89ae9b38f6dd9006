"""Version 1 of the gRPC API. The modules are generated from the .proto files by `make protos`."""
