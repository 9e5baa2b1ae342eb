{{/*
Baton's configuration for one component. It leaves out the sections that only others read, so that
a change to the router's settings does not load the model again.
*/}}
{{- define "baton.config" -}}
{{- $ := first . }}
{{- $component := last . }}
{{- $config := mergeOverwrite (include "baton.derivedConfig" $ | fromYaml) (deepCopy $.Values.config) }}
{{- if eq $component "router" }}
  {{- range splitList " " "prefill decode" }}
    {{- $_ := set (get $config .) "count" (int (get $.Values .).replicas) }}
  {{- end }}
{{- else }}
  {{- $config = omit $config "router" "admission" "autoscale" "discovery" }}
  {{- range without (list "gateway" "prefill" "decode") $component }}
    {{- $config = omit $config . }}
  {{- end }}
{{- end }}
{{- if has $component (list "prefill" "decode") }}
  {{- $pool := include "baton.values" . | fromYaml }}
  {{- $tier := dict "memory_bytes" (print (include "baton.hostCacheMiB" $pool) "MiB") }}
  {{- $config = merge (dict "health" (dict "drain_seconds" $pool.drainSeconds) "host_cache" $tier) $config }}
{{- else if eq $component "master" }}
  {{- /* It moves no state, so it has no adapter. */}}
  {{- $config = omit $config "transfer" }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{- define "baton.derivedConfig" -}}
{{- $router := include "baton.name" (list $ "router") }}
model: {{ .Values.model.name | quote }}
{{- with .Values.model.revision }}
model_revision: {{ quote . }}
{{- end }}
{{- with .Values.model.servedName }}
served_model_name: {{ quote . }}
{{- end }}
host: 0.0.0.0
vllm_args: {{ toJson .Values.vllmArgs }}
gateway:
  routers: [{{ printf "%s:8001" $router | quote }}]
  vllm_args: {{ toJson .Values.gateway.vllmArgs }}
  drain_seconds: {{ .Values.gateway.drainSeconds }}
  {{- if .Values.gateway.traceClaim }}
  trace_path: /traces
  {{- end }}
router:
  metrics_port: 9100
worker:
  metrics_port: {{ include "baton.workerMetricsPort" $ }}
discovery:
  namespace: {{ .Release.Namespace | quote }}
  services:
    {{- range splitList " " (include "baton.pools" $) }}
    - {{ include "baton.serviceName" (list $ .) }}
    {{- end }}
transfer:
  protocol: {{ ternary "rdma" "tcp" .Values.rdma.enabled }}
{{- if .Values.store.replicas }}
pool:
  address: {{ include "baton.name" (list $ "master") }}:8200
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{ $role }}:
  vllm_args:
    - --tensor-parallel-size={{ $pool.tensorParallel }}
    - --data-parallel-size={{ $pool.dataParallel }}
    {{- if gt (int $pool.pipelineParallel) 1 }}
    - --pipeline-parallel-size={{ $pool.pipelineParallel }}
    {{- end }}
    {{- if gt (int $pool.decodeContextParallel) 1 }}
    - --decode-context-parallel-size={{ $pool.decodeContextParallel }}
    {{- end }}
    {{- range $pool.vllmArgs }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- if ne .Values.autoscaling.mode "none" }}
autoscale:
  {{- range $role := list "prefill" "decode" }}
  min_{{ $role }}: {{ (get $.Values $role).replicas }}
  max_{{ $role }}: {{ (get $.Values $role).maxReplicas }}
  {{- end }}
{{- end }}
{{- if .Values.tls.existingSecret }}
security:
  tls:
    cert_file: /etc/baton-tls/tls.crt
    key_file: /etc/baton-tls/tls.key
    ca_file: /etc/baton-tls/ca.crt
    server_name: {{ include "baton.serverName" $ | quote }}
{{- end }}
{{- end }}
