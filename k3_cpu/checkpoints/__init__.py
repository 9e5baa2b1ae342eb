"""Untrained checkpoints of K3's architecture, made from a seed. Importing this needs no torch."""
