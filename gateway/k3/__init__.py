"""Kimi K3's chat format, in and out, at a cost that follows what is new."""
