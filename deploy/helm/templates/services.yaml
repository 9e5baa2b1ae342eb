{{- range $component := without (splitList " " (include "baton.components" .)) "store" }}
{{- $self := list $ $component }}
{{- $own := get $.Values $component }}
{{- $isPool := has $component (list "prefill" "decode") }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "baton.serviceName" $self }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" $self | nindent 4 }}
  {{- with dig "service" "annotations" dict $own }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ dig "service" "type" "ClusterIP" $own }}
  {{- if $isPool }}
  # Routers read its EndpointSlices, and dial each rank.
  clusterIP: None
  {{- end }}
  selector:
    {{- include "baton.selector" $self | nindent 4 }}
    {{- if and $isPool (gt (int $own.nodes) 1) (eq (int $own.dataParallel) 1) }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  ports:
    {{- range $name, $port := include "baton.ports" $self | fromYaml }}
    - {name: {{ $name }}, port: {{ dig "service" "port" $port $own }}, targetPort: {{ $name }}}
    {{- end }}
{{- end }}
