"""K3's text model in plain PyTorch, on vLLM's paged cache."""
