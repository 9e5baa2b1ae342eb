"""The prefill role: which prompt gets the next step, and the handoff."""
