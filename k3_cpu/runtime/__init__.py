"""What vLLM's CUDA wheel lacks to run on a CPU: a platform, operators and attention."""
