{{- if .Values.disruptionBudgets }}
{{- range without (splitList " " (include "baton.components" .)) "master" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  # Or a pod that is still loading would hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
