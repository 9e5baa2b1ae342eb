{{- define "baton.gateway" -}}
{{- $scheme := dig "security" "tls" "http" false .Values.config | ternary "HTTPS" "HTTP" -}}
component: gateway
args: [gateway]
replicas: {{ .Values.gateway.replicas }}
strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
progressDeadlineSeconds: {{ include "baton.progressDeadline" $ }}
keys: [cluster-secret, hf-token]
watchesKeys: true
tracePath: {{ (include "baton.config" (list $ "gateway") | fromYaml).gateway.trace_path | toJson }}
graceSeconds: {{ add .Values.gateway.drainSeconds 15 }}
probes:
  startupProbe:
    httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
    periodSeconds: 5
    failureThreshold: 120
  readinessProbe:
    httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
    periodSeconds: 5
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
    timeoutSeconds: 10
    failureThreshold: 6
  # The Service must stop sending connections before the port closes.
  lifecycle: {preStop: {sleep: {seconds: 5}}}
{{- end }}
{{ include "baton.deployment" (set (include "baton.gateway" . | fromYaml) "root" $) }}
