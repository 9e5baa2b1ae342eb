{{- define "baton.master" -}}
component: master
args: [store, --memory=0]
replicas: 1
# Two masters behind one Service would each know half of the pool.
strategy: {type: Recreate}
probes:
  readinessProbe:
    tcpSocket: {port: rpc}
    periodSeconds: 2
  livenessProbe:
    httpGet: {path: /health, port: metrics-0}
    initialDelaySeconds: 30
    timeoutSeconds: 5
{{- end }}

{{- define "baton.store" -}}
component: store
args:
  - store
  - --join={{ include "baton.name" (list $ "master") }}:8200
  - --memory={{ .Values.store.sizeGiB }}GiB
replicas: {{ .Values.store.replicas }}
strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
movesState: true
{{- if .Values.rdma.enabled }}
# The adapters are in the workers' nodes.
{{- $tolerations := list }}
{{- range splitList " " (include "baton.pools" $) }}
  {{- $tolerations = concat $tolerations ((include "baton.values" (list $ .) | fromYaml).tolerations | default list) }}
{{- end }}
tolerations: {{ uniq $tolerations | toJson }}
{{- end }}
{{- $requests := dict "cpu" "100m" "memory" (printf "%dMi" (add (mul .Values.store.sizeGiB 1024) 512)) }}
resources: {{ mergeOverwrite (dict "requests" $requests) (deepCopy (.Values.store.resources | default dict)) | toJson }}
{{- end }}

{{- if .Values.store.replicas }}
{{ include "baton.deployment" (set (include "baton.master" . | fromYaml) "root" $) }}
---
{{ include "baton.deployment" (set (include "baton.store" . | fromYaml) "root" $) }}
{{- end }}
