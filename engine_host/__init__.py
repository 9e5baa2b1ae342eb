"""One vLLM engine behind the worker protocol; what both roles share."""
