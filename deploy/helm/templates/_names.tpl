{{/* Helpers that concern one component take (list $ "component"). */}}

{{- define "baton.fullname" -}}
{{- ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) -}}
{{- end }}

{{- define "baton.name" -}}
{{- include "baton.fullname" (first .) }}-{{ last . }}
{{- end }}

{{/* A LeaderWorkerSet makes a Service with its own name, so a pool's needs another. */}}
{{- define "baton.serviceName" -}}
{{- include "baton.name" . }}{{ if has (last .) (list "prefill" "decode") }}-ranks{{ end }}
{{- end }}

{{- define "baton.secretName" -}}
{{- .Values.secrets.existingSecret | default (include "baton.fullname" .) -}}
{{- end }}

{{/* Routers dial workers by address, which no certificate names. */}}
{{- define "baton.serverName" -}}
{{- .Values.tls.serverName | default (include "baton.name" (list $ "router")) -}}
{{- end }}

{{- define "baton.releaseSelector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.selector" -}}
{{ include "baton.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "baton.labels" -}}
{{- $ := first . -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The inside of `metadata`. It ends with the labels, so that more may follow. */}}
{{- define "baton.metadata" -}}
name: {{ include "baton.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end }}

{{/* The pools and the components that this release runs, separated by spaces. */}}
{{- define "baton.pools" -}}
{{ if .Values.prefill.replicas }}prefill {{ end }}decode
{{- end }}

{{- define "baton.components" -}}
gateway router {{ include "baton.pools" . }}{{ if .Values.store.replicas }} master store{{ end }}
{{- end }}

{{/* A component's values as YAML. For a pool, over those of `workers`. */}}
{{- define "baton.values" -}}
{{- $ := first . }}
{{- $shared := ternary $.Values.workers dict (has (last .) (list "prefill" "decode")) }}
{{- mergeOverwrite (deepCopy $shared) (deepCopy (get $.Values (last .))) | toYaml }}
{{- end }}

{{/* On a node's own network, 9100 is node-exporter's. */}}
{{- define "baton.workerMetricsPort" -}}
{{- (.Values.network).host | empty | ternary 9100 8300 -}}
{{- end }}

{{/* A component's ports as YAML. Each data-parallel rank in a pod has its own two. */}}
{{- define "baton.ports" -}}
{{- $own := include "baton.values" . | fromYaml }}
{{- if eq (last .) "gateway" }}
http: 8000
{{- else if eq (last .) "router" }}
grpc: 8001
metrics-0: 9100
{{- else if eq (last .) "master" }}
rpc: 8200
metrics-0: 8201
directory: 8202
{{- else if ne (last .) "store" }}
{{- $metricsPort := include "baton.workerMetricsPort" (first .) }}
{{- range until (int (max 1 (div $own.dataParallel $own.nodes))) }}
grpc-{{ . }}: {{ add 8100 . }}
metrics-{{ . }}: {{ add $metricsPort . }}
{{- end }}
{{- end }}
{{- end }}
