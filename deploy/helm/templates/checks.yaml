{{- /* What values.schema.json cannot say. This file renders nothing. */}}
{{- $name := include "baton.fullname" . }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,35}$" $name) }}
  {{- fail (printf "the release gives the name %q, which must start with a letter, have no dot, and fit 36 characters" $name) }}
{{- end }}
{{- range $role := splitList " " (include "baton.pools" .) }}
  {{- $pool := get $.Values $role }}
  {{- $spread := gt (int $pool.dataParallel) 1 | ternary "dataParallel" "tensorParallel" }}
  {{- $stages := eq $spread "tensorParallel" | ternary ($pool.pipelineParallel | default 1 | int) 1 }}
  {{- if mod (mul (get $pool $spread) $stages) $pool.nodes }}
    {{- fail (printf "%s.%s%s must be a multiple of %s.nodes" $role $spread (gt $stages 1 | ternary " x pipelineParallel" "") $role) }}
  {{- end }}
  {{- if mod $pool.tensorParallel ($pool.decodeContextParallel | default 1) }}
    {{- fail (printf "%s.decodeContextParallel must divide %s.tensorParallel" $role $role) }}
  {{- end }}
  {{- if and (ne $.Values.autoscaling.mode "none") (lt (int $pool.maxReplicas) (int $pool.replicas)) }}
    {{- fail (printf "%s.maxReplicas is less than %s.replicas" $role $role) }}
  {{- end }}
{{- end }}
{{- range concat .Values.vllmArgs .Values.prefill.vllmArgs .Values.decode.vllmArgs }}
  {{- if regexMatch "^(-tp|-pp|-dp|--(tensor|pipeline|data).parallel.size|--nnodes)(=|$)" (toString .) }}
    {{- fail (printf "vllmArgs has %s: set tensorParallel, pipelineParallel, dataParallel and nodes instead, which also size the pods" .) }}
  {{- end }}
{{- end }}
{{- if and (ne .Values.autoscaling.mode "none") (dig "autoscale" "change_roles" false .Values.config) }}
  {{- fail "config.autoscale.change_roles cannot be used with autoscaling.mode: Kubernetes counts a pod by the role that it started with" }}
{{- end }}
{{- with .Values.model }}
  {{- if and (hasPrefix "/" .name) (not (or .existingClaim .hostPath .size)) (hasPrefix "/models" .name) }}
    {{- fail "model.name is a folder under /models: set model.existingClaim or model.hostPath" }}
  {{- end }}
  {{- if and .revision (not (include "baton.isHubModel" $)) }}
    {{- fail "model.revision needs a Hugging Face name in model.name" }}
  {{- end }}
  {{- if and .offline (include "baton.isHubModel" $) (not (or .existingClaim .hostPath .size)) }}
    {{- fail "model.offline needs a volume that holds the model: set model.existingClaim or model.hostPath" }}
  {{- end }}
{{- end }}
{{- with .Values.network }}
  {{- if and .host .attachments }}
    {{- fail "network.host and network.attachments exclude each other" }}
  {{- end }}
  {{- if and .host $.Values.networkPolicy.enabled $.Values.store.replicas (not .nodeCidrs) }}
    {{- fail "network.host needs network.nodeCidrs, or the master's NetworkPolicy would shut the workers out" }}
  {{- end }}
{{- end }}
{{- with dig "gateway" "trace_path" "" .Values.config }}
  {{- if or (not (isAbs .)) (has (clean .) (list "/" "/tmp" "/models")) }}
    {{- fail "config.gateway.trace_path must be a folder of its own, such as /traces: the chart mounts a volume there" }}
  {{- end }}
{{- end }}
{{- range list "api_key" "admin_key" "cluster_secret" "tenants" }}
  {{- if dig "security" . nil $.Values.config }}
    {{- fail (printf "config.security.%s would be stored in a ConfigMap: use secrets.existingSecret" .) }}
  {{- end }}
{{- end }}
{{- range list "model_revision" "vllm_args" "host" "advertise_host" "port" "prefill" "decode" "gateway.vllm_args" "router.port" "router.metrics_port" "worker.port" "worker.metrics_port" "pool.port" "security.keys_path" "host_cache.memory_bytes" "host_cache.prefill_bytes" "host_cache.decode_bytes" }}
  {{- $path := splitList "." . }}
  {{- $section := eq (len $path) 1 | ternary $.Values.config (get $.Values.config (first $path) | default dict) }}
  {{- if hasKey $section (last $path) }}
    {{- fail (printf "config.%s is set by the chart: see values.yaml" .) }}
  {{- end }}
{{- end }}
