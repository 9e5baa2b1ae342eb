from cluster_api.config.section import Section


class DiscoveryConfig(Section):
    pass
