"""The snapshot logic that runs beside the scheduler. It imports neither torch nor vLLM."""
