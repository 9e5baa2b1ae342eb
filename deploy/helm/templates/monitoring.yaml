{{- $monitoring := .Values.monitoring }}
{{- $hasOperator := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
{{- if eq (toString $monitoring.prometheus) "auto" | ternary $hasOperator $monitoring.prometheus }}
{{- range $component := without (splitList " " (include "baton.components" .)) "store" }}
{{- $self := list $ $component }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  endpoints:
    {{- range $name, $_ := include "baton.ports" $self | fromYaml }}
    {{- if regexMatch "^(metrics|http)" $name }}
    - port: {{ $name }}
      interval: {{ $monitoring.interval }}
      {{- if and $monitoring.tenantUsage (has $component (list "gateway" "router")) }}
      authorization:
        credentials: {name: {{ include "baton.secretName" $ | quote }}, key: admin-key}
      {{- end }}
      {{- if and (eq $name "http") (dig "security" "tls" "http" false $.Values.config) }}
      scheme: https
      tlsConfig:
        ca: {secret: {name: {{ quote $.Values.tls.existingSecret }}, key: ca.crt}}
        serverName: {{ include "baton.serverName" $ | quote }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- with .Files.Get "alerts/baton.rules.yaml" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.metadata" (list $ "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- fromYaml . | toYaml | nindent 2 }}
{{- end }}
{{- end }}
{{- if $monitoring.dashboards }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ "dashboards") | nindent 2 }}
    {{- with $monitoring.dashboardLabels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{- /* Grafana's sidecar puts every ConfigMap's files in one folder. */}}
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  baton-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
