"""Reading tenants' counts, and requests' log lines."""

import shlex

from prometheus_client.parser import text_string_to_metric_families


def tenant_tokens(http, tenant, url="/metrics", key="admin-key"):
    """Input, cached and output."""
    text = http.get(url, headers={"authorization": f"Bearer {key}"}).text
    found = {
        sample.labels["kind"]: sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "baton_tenant_tokens_total" and sample.labels["tenant"] == tenant
    }
    return [found[kind] for kind in ("input", "cached", "output")]


def logged(log, request_id, message="answered"):
    """The fields of the last such line in a text log, if there is one."""
    for line in reversed(log.read_text().splitlines()):
        if f" {message} request_id=" in line and request_id in line:
            return dict(word.split("=", 1) for word in shlex.split(line) if "=" in word)
    return None
