"""The session that a client says a request belongs to."""

from collections.abc import Mapping

from blake3 import blake3

from gateway.body import Body

# Claude Code's, Codex's present and earlier ones, and Baton's own. A subagent has its parent's
# session id, and so stays with the same weights.
_HEADERS = ("x-baton-session", "x-claude-code-session-id", "session-id", "session_id")
_FIELDS = ("prompt_cache_key", "session_id")


def read_session_id(headers: Mapping[str, str], body: Body) -> str:
    """A digest, so that its length is fixed and nothing of the client's is passed on."""
    for given in (*map(headers.get, _HEADERS), *map(body.get, _FIELDS)):
        if given and isinstance(given, str):
            return blake3(given.encode(errors="replace")).hexdigest(16)
    return ""
