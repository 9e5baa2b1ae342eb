{{- $job := include "baton.serviceName" (list $ "router") }}
{{- range $role := splitList " " (include "baton.pools" .) }}
{{- $self := list $ $role }}
{{- $pool := get $.Values $role }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" (include "baton.name" $self) }}
{{- if gt (int $pool.nodes) 1 }}
  {{- $target = merge (dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet") $target }}
{{- end }}
{{- if eq $.Values.autoscaling.mode "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  triggers:
    - type: prometheus
      # One replica for each worker wanted.
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.autoscaling.prometheusUrl }}
        query: max(baton_wanted_workers{namespace="{{ $.Release.Namespace }}",job="{{ $job }}",role="{{ $role }}"})
        threshold: "1"
        # No answer must leave the pool as it is, not count as zero.
        ignoreNullValues: "false"
{{- else if eq $.Values.autoscaling.mode "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $pool.replicas }}
  maxReplicas: {{ $pool.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_wanted_workers
          selector:
            matchLabels: {job: {{ $job }}, role: {{ $role }}}
        target: {type: AverageValue, averageValue: "1"}
{{- end }}
{{- end }}
