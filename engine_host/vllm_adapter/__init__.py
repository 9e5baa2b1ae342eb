"""Every use that engine_host makes of vLLM."""
