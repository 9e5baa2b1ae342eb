"""Baton beside vLLM's Mooncake connectors and one colocated vLLM engine."""
