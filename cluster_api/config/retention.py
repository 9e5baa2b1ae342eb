from pydantic import NonNegativeInt

from cluster_api.config.section import Section


class RetentionConfig(Section):
    interval_tokens: NonNegativeInt = 0
    """Also keep a state every so many tokens. 0 keeps none."""
