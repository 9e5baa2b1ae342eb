{{/* Not empty if the model is a Hugging Face name. */}}
{{- define "baton.isHubModel" -}}
{{- if regexMatch "^[^/.~][^/]*/" .Values.model.name }}true{{ end }}
{{- end }}

{{- define "baton.downloadsModel" -}}
{{- if not .Values.model.offline }}{{ include "baton.isHubModel" . }}{{ end }}
{{- end }}

{{/* Only the chart's own claim is sure to reach a gateway's node, so any other takes a reason. */}}
{{- define "baton.gatewayMountsModels" -}}
{{- with .Values.model }}
{{- $isOwnClaim := and .size (not .existingClaim) (not .hostPath) }}
{{- if or (hasPrefix "/" .name) (and (include "baton.isHubModel" $) (or .offline $isOwnClaim)) }}true{{ end }}
{{- end }}
{{- end }}

{{/* How long a rollout may wait for a worker. A gateway is not ready before one is. */}}
{{- define "baton.progressDeadline" -}}
{{- $download := include "baton.downloadsModel" . | empty | ternary 0 (.Values.model.downloadSeconds | default 14400) }}
{{- add $download .Values.model.loadSeconds 600 }}
{{- end }}

{{/* Takes (list $ isReadOnly). The kubelet leaves the owners of a read-only claim's files alone. */}}
{{- define "baton.modelVolume" -}}
{{- $ := first . }}
{{- $isReadOnly := last . }}
{{- with $.Values.model }}
{{- if .existingClaim -}}
persistentVolumeClaim: {claimName: {{ quote .existingClaim }}, readOnly: {{ $isReadOnly }}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: Directory}
{{- else if .size -}}
persistentVolumeClaim: {claimName: {{ include "baton.name" (list $ "models") }}, readOnly: {{ $isReadOnly }}}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}
{{- end }}

{{/* Empty if compiled kernels end with their pod. */}}
{{- define "baton.kernelVolume" -}}
{{- with .Values.kernelCache }}
{{- if .existingClaim -}}
persistentVolumeClaim: {claimName: {{ quote .existingClaim }}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
{{- end }}
