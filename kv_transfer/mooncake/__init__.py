"""Loading Mooncake, and its Transfer Engine."""
