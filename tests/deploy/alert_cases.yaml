# For `promtool test rules`. Namespace "bad" has the fault, and "good" stays just short of it.
rule_files: [../../deploy/alerts/baton.rules.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'baton_ready_workers{role="decode"}', values: 1x4 stale}
    alert_rule_test:
      - {alertname: BatonNoRouter, eval_time: 6m, exp_alerts: []}
      - alertname: BatonNoRouter
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Prometheus sees no router."
              runbook: docs/runbook.md#batonnorouter
  - interval: 1m
    input_series:
      - {series: 'baton_ready_workers{namespace="bad",role="decode"}', values: 1 1 0x5}
      - {series: 'baton_ready_workers{namespace="good",role="decode"}', values: 1x7}
      - {series: 'baton_ready_workers{namespace="good",role="prefill"}', values: 0x7}
    alert_rule_test:
      - {alertname: BatonNoDecodeWorker, eval_time: 2m, exp_alerts: []}
      - alertname: BatonNoDecodeWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations:
              summary: "No decode worker is ready, so no request can be answered."
              runbook: docs/runbook.md#batonnodecodeworker
  - interval: 1m
    input_series:
      - {series: 'baton_requests_total{namespace="bad"}', values: 0+100x20}
      - {series: 'baton_errors_total{namespace="bad",code="internal"}', values: 0+2x20}
      - {series: 'baton_requests_total{namespace="good"}', values: 0+100x20}
      - {series: 'baton_errors_total{namespace="good",code="invalid"}', values: 0+50x20}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: BatonRequestsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations:
              summary: "2% of requests fail."
              runbook: docs/runbook.md#batonrequestsfailing
  - interval: 1m
    input_series:
      - {series: 'baton_gateway_responses_total{instance="bad",status="200"}', values: 0+90x20}
      - {series: 'baton_gateway_responses_total{instance="bad",status="503"}', values: 0+10x20}
      - {series: 'baton_gateway_responses_total{instance="good",status="401"}', values: 0+90x20}
    alert_rule_test:
      - {alertname: BatonGatewayErrors, eval_time: 4m, exp_alerts: []}
      - alertname: BatonGatewayErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad answers 10% with a 5xx."
              runbook: docs/runbook.md#batongatewayerrors
  - interval: 1m
    input_series:
      - {series: 'baton_workers{namespace="bad",role="decode",state="unhealthy"}', values: 2x9}
      - {series: 'baton_workers{namespace="good",role="decode",state="draining"}', values: 2x9}
    alert_rule_test:
      - {alertname: BatonWorkerUnhealthy, eval_time: 4m, exp_alerts: []}
      - alertname: BatonWorkerUnhealthy
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad, role: decode}
            exp_annotations:
              summary: "Workers out of rotation in the decode pool: 2."
              runbook: docs/runbook.md#batonworkerunhealthy
  - interval: 1m
    input_series:
      - {series: 'baton_worker_departures_total{namespace="bad",cause="lost"}', values: 0x60 1x9 2x9 3x9}
      - {series: 'baton_worker_departures_total{namespace="good",cause="drained"}', values: 0+1x90}
    alert_rule_test:
      - {alertname: BatonWorkersCrashing, eval_time: 75m, exp_alerts: []}
      - alertname: BatonWorkersCrashing
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "Workers left without a drain three or more times in an hour."
              runbook: docs/runbook.md#batonworkerscrashing
  - interval: 1m
    input_series:
      - {series: 'baton_requests_total{namespace="bad"}', values: 0+100x20}
      - {series: 'baton_errors_total{namespace="bad",code="overloaded"}', values: 0+20x20}
      - {series: 'baton_requests_total{namespace="good"}', values: 0+100x20}
      - {series: 'baton_errors_total{namespace="good",code="overloaded"}', values: 0+4x20}
    alert_rule_test:
      - {alertname: BatonRequestsRefused, eval_time: 9m, exp_alerts: []}
      - alertname: BatonRequestsRefused
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "20% of requests are refused with 429."
              runbook: docs/runbook.md#batonrequestsrefused
  - interval: 1m
    input_series:
      - {series: 'baton_first_token_seconds_bucket{namespace="bad",le="3.0"}', values: 0+90x20}
      - {series: 'baton_first_token_seconds_bucket{namespace="bad",le="5.0"}', values: 0+100x20}
      - {series: 'baton_first_token_seconds_bucket{namespace="bad",le="+Inf"}', values: 0+100x20}
      - {series: 'baton_first_token_seconds_bucket{namespace="good",le="3.0"}', values: 0+90x20}
      - {series: 'baton_first_token_seconds_bucket{namespace="good",le="5.0"}', values: 0+100x20}
      - {series: 'baton_first_token_seconds_bucket{namespace="good",le="+Inf"}', values: 0+100x20}
      - {series: 'baton_target_seconds{namespace="bad",stage="first_token"}', values: 2x20}
      - {series: 'baton_target_seconds{namespace="good",stage="first_token"}', values: 5x20}
    alert_rule_test:
      - {alertname: BatonFirstTokenSlow, eval_time: 9m, exp_alerts: []}
      - alertname: BatonFirstTokenSlow
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "The first token takes 4s at p95, over its target."
              runbook: docs/runbook.md#batonfirsttokenslow
  - interval: 1m
    input_series:
      - {series: 'baton_inter_token_seconds_sum{namespace="bad"}', values: 0+8x20}
      - {series: 'baton_inter_token_seconds_count{namespace="bad"}', values: 0+100x20}
      - {series: 'baton_inter_token_seconds_sum{namespace="good"}', values: 0+8x20}
      - {series: 'baton_inter_token_seconds_count{namespace="good"}', values: 0+100x20}
      - {series: 'baton_target_seconds{namespace="bad",stage="inter_token"}', values: 0.05x20}
    alert_rule_test:
      - {alertname: BatonInterTokenSlow, eval_time: 9m, exp_alerts: []}
      - alertname: BatonInterTokenSlow
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "Tokens come 80ms apart on average, over their target."
              runbook: docs/runbook.md#batonintertokenslow
  - interval: 1m
    input_series:
      - {series: 'baton_wanted_workers{namespace="bad",role="prefill"}', values: 5x70}
      - {series: 'baton_ready_workers{namespace="bad",role="prefill"}', values: 3x70}
      - {series: 'baton_wanted_workers{namespace="good",role="prefill"}', values: 5x70}
      - {series: 'baton_ready_workers{namespace="good",role="prefill"}', values: 3x40 5x30}
    alert_rule_test:
      - {alertname: BatonPoolShort, eval_time: 59m, exp_alerts: []}
      - alertname: BatonPoolShort
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad, role: prefill}
            exp_annotations:
              summary: "The prefill pool has been short for an hour, now by 2."
              runbook: docs/runbook.md#batonpoolshort
  - interval: 1m
    input_series:
      - {series: 'baton_worker_checksum_failures_total{instance="bad"}', values: 0x4 1x9}
      - {series: 'baton_worker_checksum_failures_total{instance="good"}', values: 0x14}
      - {series: 'baton_worker_host_copies_total{instance="host",kind="reload",outcome="failed"}', values: 0x4 1x9}
      - {series: 'baton_worker_host_copies_total{instance="good",kind="reload",outcome="done"}', values: 0+1x14}
    alert_rule_test:
      - {alertname: BatonChecksumMismatch, eval_time: 4m, exp_alerts: []}
      - alertname: BatonChecksumMismatch
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad found damaged bytes in a pull or in its host tier."
              runbook: docs/runbook.md#batonchecksummismatch
          - exp_labels: {severity: critical, instance: host}
            exp_annotations:
              summary: "host found damaged bytes in a pull or in its host tier."
              runbook: docs/runbook.md#batonchecksummismatch
  - interval: 1m
    input_series:
      - {series: 'baton_worker_pulls_total{instance="bad",outcome="failed"}', values: 0+25x20}
      - {series: 'baton_worker_pulls_total{instance="bad",outcome="pulled"}', values: 0+75x20}
      - {series: 'baton_worker_pulls_total{instance="good",outcome="failed"}', values: 0+1x20}
      - {series: 'baton_worker_pulls_total{instance="good",outcome="pulled"}', values: 0+99x20}
    alert_rule_test:
      - {alertname: BatonPullsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: BatonPullsFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "25% of pulls by bad fail."
              runbook: docs/runbook.md#batonpullsfailing
  - interval: 1m
    input_series:
      - {series: 'baton_missed_tokens_total{namespace="bad",reason="evicted"}', values: 0+75x50}
      - {series: 'baton_missed_tokens_total{namespace="bad",reason="new_tokens"}', values: 0+25x50}
      - {series: 'baton_missed_tokens_total{namespace="good",reason="evicted"}', values: 0+25x50}
      - {series: 'baton_missed_tokens_total{namespace="good",reason="new_tokens"}', values: 0+75x50}
    alert_rule_test:
      - {alertname: BatonReuseLost, eval_time: 29m, exp_alerts: []}
      - alertname: BatonReuseLost
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "75% of prefill is for turns whose snapshot was lost."
              runbook: docs/runbook.md#batonreuselost
  - interval: 1m
    input_series:
      - {series: 'baton_worker_expired_leases_total{instance="bad"}', values: 0+1x30}
      - {series: 'baton_worker_expired_leases_total{instance="good"}', values: 0 9x30}
    alert_rule_test:
      - {alertname: BatonLeasesExpiring, eval_time: 19m, exp_alerts: []}
      - alertname: BatonLeasesExpiring
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "Leases on bad keep expiring without a release."
              runbook: docs/runbook.md#batonleasesexpiring
  - interval: 1m
    input_series:
      - {series: 'baton_worker_pool_up{namespace="bad",instance="a"}', values: 0x9}
      - {series: 'baton_worker_pool_up{namespace="bad",instance="b"}', values: 0x9}
      - {series: 'baton_worker_pool_up{namespace="good",instance="c"}', values: 0 0 1x7}
    alert_rule_test:
      - {alertname: BatonStoreDown, eval_time: 4m, exp_alerts: []}
      - alertname: BatonStoreDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: "Workers that cannot reach Mooncake Store: 2."
              runbook: docs/runbook.md#batonstoredown
