"""The public gRPC service: where each turn runs, and the life of its request."""
