"""Snapshots: parking them, offering them under a lease, and pulling them over Mooncake."""
