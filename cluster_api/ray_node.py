"""What a Ray process does before it loads vLLM."""

import os


def advertise_node() -> str:
    """Make vLLM and Mooncake give out the address that Ray knows this node by, and return it."""
    import ray

    return os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())
