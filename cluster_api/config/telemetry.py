from typing import Literal

from cluster_api.config.section import Section


class TelemetryConfig(Section):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Of Baton's own logs. `VLLM_LOGGING_LEVEL` sets vLLM's."""
