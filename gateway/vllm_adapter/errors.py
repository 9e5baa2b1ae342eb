"""vLLM's and pydantic's errors as the gateway's."""

import logging
import traceback
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.exception_handling.handlers.validation import clean_loc_for_param

from gateway.errors import ApiError, invalid

logger = logging.getLogger(__name__)


def from_response(response: Any) -> ApiError:
    error = response.error
    return ApiError(400 if error.code == 501 else error.code, error.message, error.param)


def from_exception(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Of a union's many complaints, the deepest is about the member that was meant.
        problems = error.errors(include_url=False, include_input=False)[:100]
        first = max(problems, key=lambda problem: len(problem["loc"]))
        return invalid(clean_loc_for_param(first["loc"]) or "request", first["msg"])
    if isinstance(error, RecursionError):
        return ApiError(400, "the nesting of a schema or of a call's arguments is too deep")
    result = from_response(create_error_response(error))
    if result.status != 500:
        return result
    # The frames alone: an exception's text can quote the prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("a request failed with %s\n%s", type(error).__name__, frames)
    return ApiError(500, f"the gateway failed ({type(error).__name__})")
