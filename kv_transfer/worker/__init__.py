"""What runs beside the model on each rank: cache memory, reads and checksums."""
