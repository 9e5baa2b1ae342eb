from cluster_api.config.section import Section


class SecurityConfig(Section):
    pass
