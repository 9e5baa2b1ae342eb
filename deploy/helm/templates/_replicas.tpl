{{/*
A workload's replica count, or nothing. It takes (list $ component apiVersion kind count).

The running count stays while an autoscaler is in charge, or while the values' count is the one that
was last applied. Leaving the field out would reset it to 1, and any other number would conflict
with whoever scaled it.
*/}}
{{- define "baton.replicas" -}}
{{- $ := first . }}
{{- $count := last . | int }}
{{- $live := lookup (index . 2) (index . 3) $.Release.Namespace (include "baton.name" (slice . 0 2)) }}
{{- $isAutoscaled := and (has (index . 1) (list "prefill" "decode")) (ne $.Values.autoscaling.mode "none") }}
{{- $isUnchanged := eq (dig "metadata" "annotations" "baton/replicas" "" $live) (toString $count) }}
{{- if and $live (or $isAutoscaled $isUnchanged) -}}
replicas: {{ $live.spec.replicas }}
{{- else if not $isAutoscaled -}}
replicas: {{ $count }}
{{- end }}
{{- end }}

{{/* The start of a workload, up to its count. It takes the same list. */}}
{{- define "baton.workload" -}}
apiVersion: {{ index . 2 }}
kind: {{ index . 3 }}
metadata:
  {{- include "baton.metadata" (slice . 0 2) | nindent 2 }}
  annotations:
    baton/replicas: {{ last . | int | quote }}
spec:
  {{- include "baton.replicas" . | nindent 2 }}
{{- end }}
