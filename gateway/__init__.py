"""The HTTP APIs: vLLM's frontend over the router."""
