"""The decode role: how much prefill a step carries, and suspend, resume and replay."""
