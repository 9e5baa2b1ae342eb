from cluster_api.config.section import Section


class HealthConfig(Section):
    pass
