# Each alert has a section of docs/runbook.md, and cases in tests/deploy/alert_cases.yaml.
# `namespace` keeps clusters apart on Kubernetes; elsewhere the label is absent, which also works.
groups:
  - name: baton-availability
    rules:
      - alert: BatonNoRouter
        expr: absent(baton_ready_workers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus sees no router.
          runbook: docs/runbook.md#batonnorouter
      - alert: BatonNoDecodeWorker
        expr: max by (namespace) (baton_ready_workers{role="decode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No decode worker is ready, so no request can be answered.
          runbook: docs/runbook.md#batonnodecodeworker
      - alert: BatonRequestsFailing
        expr: |
          sum by (namespace) (rate(baton_errors_total{code=~"internal|unavailable|deadline"}[5m]))
            / sum by (namespace) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          runbook: docs/runbook.md#batonrequestsfailing
      - alert: BatonGatewayErrors
        expr: |
          sum by (namespace, instance) (rate(baton_gateway_responses_total{status=~"5.."}[5m]))
            / sum by (namespace, instance) (rate(baton_gateway_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answers {{ $value | humanizePercentage }} with a 5xx."
          runbook: docs/runbook.md#batongatewayerrors
      - alert: BatonWorkerUnhealthy
        expr: max by (namespace, role) (baton_workers{state="unhealthy"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers out of rotation in the {{ $labels.role }} pool: {{ $value }}."
          runbook: docs/runbook.md#batonworkerunhealthy
      - alert: BatonWorkersCrashing
        expr: max by (namespace) (increase(baton_worker_departures_total{cause="lost"}[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Workers left without a drain three or more times in an hour.
          runbook: docs/runbook.md#batonworkerscrashing

  - name: baton-capacity
    rules:
      - alert: BatonRequestsRefused
        expr: |
          sum by (namespace) (rate(baton_errors_total{code="overloaded"}[5m]))
            / sum by (namespace) (rate(baton_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused with 429."
          runbook: docs/runbook.md#batonrequestsrefused
      - alert: BatonFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (namespace, le) (rate(baton_first_token_seconds_bucket[5m])))
            > max by (namespace) (baton_target_seconds{stage="first_token"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The first token takes {{ $value | humanizeDuration }} at p95, over its target."
          runbook: docs/runbook.md#batonfirsttokenslow
      - alert: BatonInterTokenSlow
        expr: |
          sum by (namespace) (rate(baton_inter_token_seconds_sum[5m]))
            / sum by (namespace) (rate(baton_inter_token_seconds_count[5m]))
            > max by (namespace) (baton_target_seconds{stage="inter_token"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tokens come {{ $value | humanizeDuration }} apart on average, over their target."
          runbook: docs/runbook.md#batonintertokenslow
      - alert: BatonPoolShort
        expr: |
          max by (namespace, role) (baton_wanted_workers)
            - max by (namespace, role) (baton_ready_workers) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} pool has been short for an hour, now by {{ $value }}."
          runbook: docs/runbook.md#batonpoolshort

  - name: baton-snapshots
    rules:
      - alert: BatonChecksumMismatch
        expr: |
          increase(baton_worker_checksum_failures_total[15m]) > 0
            or sum without (kind, outcome) (increase(baton_worker_host_copies_total{outcome="failed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found damaged bytes in a pull or in its host tier."
          runbook: docs/runbook.md#batonchecksummismatch
      - alert: BatonPullsFailing
        expr: |
          sum by (namespace, instance) (rate(baton_worker_pulls_total{outcome="failed"}[5m]))
            / sum by (namespace, instance) (rate(baton_worker_pulls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of pulls by {{ $labels.instance }} fail."
          runbook: docs/runbook.md#batonpullsfailing
      - alert: BatonReuseLost
        expr: |
          sum by (namespace) (rate(baton_missed_tokens_total{reason=~"evicted|pool_miss|pull_failed"}[15m]))
            / sum by (namespace) (rate(baton_missed_tokens_total[15m])) > 0.5
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prefill is for turns whose snapshot was lost."
          runbook: docs/runbook.md#batonreuselost
      - alert: BatonLeasesExpiring
        expr: increase(baton_worker_expired_leases_total[10m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Leases on {{ $labels.instance }} keep expiring without a release."
          runbook: docs/runbook.md#batonleasesexpiring
      - alert: BatonStoreDown
        expr: count by (namespace) (baton_worker_pool_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers that cannot reach Mooncake Store: {{ $value }}."
          runbook: docs/runbook.md#batonstoredown
