{{- $self := list $ "verify" }}
{{- $isHttps := dig "security" "tls" "http" false .Values.config }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
  annotations:
    helm.sh/hook: test
    # It stays until the next run, for its log.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    seccompProfile: {type: RuntimeDefault}
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
  {{- include "baton.pullSecrets" $ | nindent 2 }}
  {{- with pick .Values.gateway "nodeSelector" "tolerations" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: verify
      {{- include "baton.image" $ | nindent 6 }}
      command: [baton]
      args:
        - verify
        - --url={{ ternary "https" "http" $isHttps }}://{{ include "baton.name" (list $ "gateway") }}:{{ .Values.gateway.service.port }}
        {{- if $isHttps }}
        - --ca-file=/etc/baton-tls/ca.crt
        - {{ print "--server-name=" (include "baton.serverName" $) | quote }}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      env:
        - name: BATON_API_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "baton.secretName" $ | quote }}, key: api-key}
        - {name: COLUMNS, value: "120"}
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      {{- if $isHttps }}
      volumeMounts:
        - {name: tls, mountPath: /etc/baton-tls, readOnly: true}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote .Values.tls.existingSecret }}
        items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
