"""The list of models. OpenAI's and Anthropic's SDKs ask for it at the same path."""

from datetime import UTC, datetime
from typing import Any

from gateway.errors import ApiError


def for_both_sdks(listed: dict[str, Any]) -> dict[str, Any]:
    """Adds Anthropic's fields to OpenAI's list."""
    models = listed["data"]
    for model in models:
        created = datetime.fromtimestamp(model["created"], UTC).isoformat()
        model |= {"type": "model", "display_name": model["id"], "created_at": created}
        model |= {"lifecycle": "active", "max_input_tokens": model["max_model_len"]}
    return listed | {"has_more": False, "first_id": models[0]["id"], "last_id": models[-1]["id"]}


def find_listed(listed: dict[str, Any], name: str) -> Any:
    for model in listed["data"]:
        if model["id"] == name:
            return model
    raise ApiError(404, f"The model `{name}` does not exist.", "model")
