"""Replays agent traffic against OpenAI-compatible servers, and measures them."""
