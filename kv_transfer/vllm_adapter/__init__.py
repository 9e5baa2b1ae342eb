"""Every use that kv_transfer makes of vLLM's internals."""
