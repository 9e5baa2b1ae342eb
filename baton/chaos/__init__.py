"""`baton verify --chaos`: seeded faults under load, on a cluster of its own."""
