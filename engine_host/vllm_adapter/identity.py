"""The model that this engine runs, as a gateway would name it."""

from vllm.config import ModelConfig
from vllm.tokenizers.registry import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from cluster_api.model_identity import identify_model


def engine_identity(model: ModelConfig) -> dict[str, str]:
    tokenizer = cached_tokenizer_from_config(model)
    config = get_hf_file_to_dict("config.json", model.model, model.revision) or {}
    return identify_model(config, None if tokenizer is None else tokenizer.get_vocab())
