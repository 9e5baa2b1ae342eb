"""One request: its state machine, its attempts on workers and its retry budget."""
