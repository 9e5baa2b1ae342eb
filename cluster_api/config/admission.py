from cluster_api.config.section import Section


class AdmissionConfig(Section):
    pass
