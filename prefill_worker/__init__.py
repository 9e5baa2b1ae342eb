"""The prefill role's engine profile and policy."""
