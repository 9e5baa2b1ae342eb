"""`Frontend`, built from vLLM's handlers. The only part of the gateway that imports vLLM."""
