"""The slow imports that every worker and gateway on a CPU makes."""

from importlib import import_module

# None of ours: their metrics would appear in every child.
_MODULES = (
    "vllm.engine.arg_utils",
    "vllm.v1.engine.core",
    "vllm.v1.engine.async_llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.entrypoints.launchers.app",
    "vllm.entrypoints.launchers.api_server.app_state",
)


def import_vllm() -> None:
    for module in _MODULES:
        import_module(module)
