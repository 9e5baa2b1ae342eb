"""Each HTTP API: what is checked and changed before vLLM's handler, and after it."""
