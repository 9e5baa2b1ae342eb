"""Each HTTP API on vLLM's handler: its request type going in, and its events coming out."""
