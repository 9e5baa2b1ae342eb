"""Which prefixes the cluster holds, and which it has seen."""
