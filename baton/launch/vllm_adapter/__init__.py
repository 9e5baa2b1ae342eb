"""All that the launchers know of vLLM's modules."""
