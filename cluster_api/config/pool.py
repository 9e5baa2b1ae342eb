from cluster_api.config.section import Section


class PoolConfig(Section):
    pass
