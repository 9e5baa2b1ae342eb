"""A refusal or a failure, and its shape in each API."""

import math
from typing import Any

from starlette.responses import JSONResponse

from cluster_api.proto.generation_pb2 import Error

_STATUSES = {
    Error.INTERNAL: 500,
    Error.INVALID: 400,
    Error.UNAVAILABLE: 503,
    Error.OVERLOADED: 429,
    Error.DEADLINE: 504,
}
_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_KINDS = {
    **_KINDS,
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# How vLLM and the workers say that a prompt does not fit.
_OVERFLOW_PHRASES = ("maximum context length", "maximum model length", "exceeds the max_model_len")
_MAX_MESSAGE_CHARS = 2000


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, retry_after_seconds: float = 0
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.retry_after_seconds = status, param, retry_after_seconds
        self.message = message[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()

    @classmethod
    def of_cluster(cls, error: Error) -> "ApiError":
        status = _STATUSES.get(error.code, 500)
        wait = error.retry_after_seconds or (1 if status in (429, 503) else 0)
        return cls(status, error.message, retry_after_seconds=wait)

    @property
    def is_overflow(self) -> bool:
        """Agents compact their history when they recognise this error."""
        return self.status == 400 and any(phrase in self.message for phrase in _OVERFLOW_PHRASES)

    def for_openai(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": self.message,
                "type": kind if self.status < 500 else "server_error",
                "param": self.param,
                "code": "context_length_exceeded" if self.is_overflow else self.status,
            }
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        message = f"prompt is too long: {self.message}" if self.is_overflow else self.message
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, path: str = "") -> JSONResponse:
        headers = {"www-authenticate": "Bearer"} if self.status == 401 else {}
        if self.retry_after_seconds:
            headers["retry-after"] = str(math.ceil(self.retry_after_seconds))
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return JSONResponse(body, self.status, headers)


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param)


def error_response(status: int, message: str) -> JSONResponse:
    return ApiError(status, message).response()
