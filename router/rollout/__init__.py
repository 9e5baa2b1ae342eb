"""Versions of the weights side by side: their shares of new sessions, and how each is doing."""
