{{/* Takes (list $ components): a peer that is this release's pods of those components. */}}
{{- define "baton.peer" -}}
podSelector:
  matchLabels:
    {{- include "baton.releaseSelector" (first .) | nindent 4 }}
  matchExpressions:
    - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (last .) }}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- range $component := without (splitList " " (include "baton.components" .)) "gateway" }}
{{- $self := list $ $component }}
{{- $grpc := list }}
{{- $metrics := list }}
{{- range $name, $port := include "baton.ports" $self | fromYaml }}
  {{- if hasPrefix "grpc" $name }}{{ $grpc = append $grpc (dict "port" $port) }}{{ end }}
  {{- if hasPrefix "metrics" $name }}{{ $metrics = append $metrics (dict "port" $port) }}{{ end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $component "router" }}
    - from:
        - {{- include "baton.peer" (list $ (list "gateway")) | nindent 10 }}
        {{- range $.Values.networkPolicy.grpcFrom }}
        - {{ toJson . }}
        {{- end }}
      ports: {{ toJson $grpc }}
    {{- else }}
    # Mooncake and NCCL listen on random ports, and ask nobody who they are.
    - from:
        - {{- include "baton.peer" (list $ (list "prefill" "decode" "store" "master")) | nindent 10 }}
        {{- /* A pod on its node's network has the node's address, and no selector matches it. */}}
        {{- if ($.Values.network).host }}
        {{- range $.Values.network.nodeCidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
        {{- end }}
    {{- if eq $component "master" }}
    # Routers read the stores' sizes, for `baton status` and the dashboard.
    - from:
        - {{- include "baton.peer" (list $ (list "router")) | nindent 10 }}
      ports: {{ toJson $metrics }}
    {{- end }}
    {{- with $grpc }}
    - from:
        - {{- include "baton.peer" (list $ (list "router")) | nindent 10 }}
      ports: {{ toJson . }}
    {{- end }}
    {{- end }}
    {{- /* An empty `from` or `ports` would mean all. */}}
    {{- if and $metrics $.Values.networkPolicy.metricsFrom }}
    - from: {{ toJson $.Values.networkPolicy.metricsFrom }}
      ports: {{ toJson $metrics }}
    {{- end }}
{{- end }}
{{- end }}
