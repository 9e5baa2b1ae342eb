{{- with .Values.model }}
{{- if and .size (not .existingClaim) (not .hostPath) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list $ "models") | nindent 2 }}
  annotations:
    # An uninstall should not cost a 1.5 TB download.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .size }}
{{- end }}
{{- end }}
