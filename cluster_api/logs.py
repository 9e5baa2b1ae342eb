"""Log records as text or JSON. Either way a message is one line, whatever a client put in it."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cluster_api.config.telemetry import TelemetryConfig

_requests = logging.getLogger("baton.requests")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_BARE = re.compile(r"[\w./:-]+", re.ASCII)
_component: str | None = None


def printable(text: str) -> str:
    """With line breaks, terminal escapes and changes of direction spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def log_request(message: str, request_id: str, **fields: Any) -> None:
    """One process's account of one request. Fields that are None or empty are left out."""
    if _requests.isEnabledFor(logging.INFO):
        kept = {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in fields.items()
            if value not in (None, "")
        }
        _requests.info(message, extra={"fields": {"request_id": request_id, **kept}})


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record), str(_component), record.levelname, record.message]
        for name, value in getattr(record, "fields", {}).items():
            words.append(f"{name}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}")
        return printable(" ".join(words))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # vLLM's rank processes load this class without `configure_logs`.
            "component": _component or record.processName,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def configure_logs(config: TelemetryConfig, component: str) -> None:
    global _component
    _component, is_json = component, config.log_format == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(level=config.log_level.upper(), handlers=[handler])
    _requests.setLevel(logging.NOTSET if config.log_requests else logging.WARNING)
    if is_json:
        logging.captureWarnings(True)
        for loaded in logging.getLogger("vllm").handlers:  # if forked after vLLM's import
            loaded.setFormatter(JsonFormatter())
        # Through the environment, so that it also reaches the processes that vLLM starts.
        settings = Path(__file__).with_name("vllm_logging.json")
        os.environ.setdefault("VLLM_LOGGING_CONFIG_PATH", str(settings))
