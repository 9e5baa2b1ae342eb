from cluster_api.config.section import Section


class AutoscaleConfig(Section):
    pass
