"""How many workers each pool should have, and when one should change its role."""
