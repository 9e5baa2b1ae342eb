"""The session that a client says a request belongs to."""

from collections.abc import Mapping

from gateway.body import Body
from gateway.long_text import digest_text

# Claude Code's, Codex's present and earlier ones, and Baton's own. A subagent has its parent's
# session id, and so stays with the same weights.
_HEADERS = ("x-baton-session", "x-claude-code-session-id", "session-id", "session_id")
_FIELDS = ("prompt_cache_key", "session_id")


def read_session_id(headers: Mapping[str, str], body: Body) -> str:
    """A digest, so that its length is fixed and nothing of the client's is passed on."""
    for given in (*map(headers.get, _HEADERS), *map(body.get, _FIELDS)):
        if given and isinstance(given, str):
            return digest_text(given)[:16].hex()
    return ""
