{{- range splitList " " (include "baton.components" .) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list $ .) | nindent 2 }}
data:
  config.yaml: |
    {{- include "baton.config" (list $ .) | nindent 4 }}
{{- end }}
