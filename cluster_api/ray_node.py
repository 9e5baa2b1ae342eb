"""What a Ray process does before it loads vLLM."""

import os

# Ray reads the first when it is imported. Without it, a call that comes after `ray.shutdown`
# starts a Ray cluster of its own.
RAY_ENVIRONMENT = {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def advertise_node() -> str:
    """Make vLLM and Mooncake give out the address that Ray knows this node by, and return it."""
    import ray

    return os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
