"""The decode role's engine profile and policy."""
