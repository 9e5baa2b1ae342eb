{{- if not .Values.secrets.existingSecret }}
{{- $name := include "baton.secretName" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" (list $ "keys") | nindent 4 }}
data:
  {{- range list "api-key" "admin-key" "cluster-secret" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secrets.huggingFaceToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
