"""The one typed configuration that every component reads."""

from cluster_api.config.load import load_config
from cluster_api.config.root import Config

__all__ = ["Config", "load_config"]
