{{- define "baton.router" -}}
component: router
args: [router]
replicas: {{ .Values.router.replicas }}
strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
keys: [cluster-secret]
watchesKeys: true
probes:
  # Ready even with no worker, so that /v1/cluster and /dashboard can show why.
  readinessProbe:
    {{- include "baton.grpcProbe" (list $ 8001) | nindent 4 }}
    initialDelaySeconds: 5
    periodSeconds: 5
  livenessProbe:
    {{- include "baton.grpcProbe" (list $ 8001) | nindent 4 }}
    initialDelaySeconds: 30
  lifecycle: {preStop: {sleep: {seconds: 5}}}
{{- end }}
{{- $self := list $ "router" }}
{{ include "baton.deployment" (set (include "baton.router" . | fromYaml) "root" $) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "baton.name" $self }}
subjects:
  - kind: ServiceAccount
    name: {{ include "baton.name" $self }}
    namespace: {{ .Release.Namespace | quote }}
