"""A vLLM plugin that runs K3's architecture on a CPU, and the small seeded checkpoints."""
