"""The workers that a router knows: discovery, connections, health and drains."""
