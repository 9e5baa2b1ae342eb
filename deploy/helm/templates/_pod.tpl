{{/*
The pod template of every component. It takes a dictionary:
  root, component
  args, env, probes       for the container
  keys                    the Secret's keys that it may read
  graceSeconds
  resources               beside those in the values
  movesState              whether it runs Mooncake's transport
  initContainer           a name and a command
*/}}
{{- define "baton.pod" -}}
{{- $ := .root }}
{{- $self := list $ .component }}
{{- $own := include "baton.values" $self | fromYaml }}
{{- $isWorker := has .component (list "prefill" "decode") }}
{{- $usesRdma := and .movesState $.Values.rdma.enabled }}
{{- $isRoot := or $isWorker $usesRdma }}
{{- $readsModel := or $isWorker (and (eq .component "gateway") (hasPrefix "/" $.Values.model.name)) }}
{{- $resources := mergeOverwrite (.resources | default dict) ($own.resources | default dict) }}
{{- if $usesRdma }}
  {{- $resources = merge $resources (dict "limits" (dict $.Values.rdma.resource $.Values.rdma.count)) }}
{{- end }}
{{- $container := dict "self" $self "own" $own "pod" . "isWorker" $isWorker "usesRdma" $usesRdma "isRoot" $isRoot "readsModel" $readsModel -}}
metadata:
  labels:
    {{- include "baton.selector" $self | nindent 4 }}
  annotations:
    checksum/config: {{ include "baton.config" $self | sha256sum | quote }}
    {{- with $own.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- if eq .component "router" }}
  serviceAccountName: {{ include "baton.name" $self }}
  {{- end }}
  automountServiceAccountToken: {{ eq .component "router" }}
  # They would set BATON_* and VLLM_* variables for any Service with such a name.
  enableServiceLinks: false
  # As process 1, Baton would not get the signals that it has no handler for.
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ .graceSeconds | default 30 }}
  securityContext:
    seccompProfile: {type: RuntimeDefault}
    {{- /* Only root keeps IPC_LOCK, and can be sure to write to a shared model volume. */}}
    {{- if not $isRoot }}
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    {{- end }}
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if not $isWorker }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "baton.selector" $self | nindent 10 }}
  {{- end }}
  {{- with .initContainer }}
  initContainers:
    - {{- toYaml . | nindent 6 }}
      {{- include "baton.container" $container | nindent 6 }}
  {{- end }}
  containers:
    - name: {{ .component }}
      command: [baton]
      args: {{ toJson .args }}
      {{- with include "baton.ports" $self | fromYaml }}
      ports:
        {{- range $name, $port := . }}
        - {name: {{ $name }}, containerPort: {{ $port }}}
        {{- end }}
      {{- end }}
      resources: {{ toJson $resources }}
      {{- with .probes }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      {{- include "baton.container" $container | nindent 6 }}
  volumes:
    - name: config
      configMap:
        name: {{ include "baton.name" $self }}
    - name: scratch
      emptyDir: {}
    {{- if $isWorker }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $own.sharedMemory | quote }}}
    {{- end }}
    {{- if $readsModel }}
    - name: models
      {{- include "baton.modelVolume" $ | nindent 6 }}
    {{- end }}
    {{- with $.Values.tls.existingSecret }}
    - name: tls
      secret:
        secretName: {{ quote . }}
    {{- end }}
{{- end }}

{{/* What a pod's containers share. */}}
{{- define "baton.container" -}}
{{- $ := first .self }}
{{- $hubCache := ternary "/models/huggingface/hub" "/tmp/hub" .isWorker }}
{{- $env := dict "BATON_CONFIG" "/etc/baton/config.yaml" "HOME" "/tmp" "USER" "baton" "HF_HUB_CACHE" $hubCache -}}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  # vLLM's kernel compilers write beside their packages.
  readOnlyRootFilesystem: {{ not .isWorker }}
  capabilities:
    drop: [ALL]
    {{- with concat (ternary (list "IPC_LOCK") list (not (empty .usesRdma))) (ternary (list "DAC_OVERRIDE") list .isWorker) }}
    add: {{ toJson . }}
    {{- end }}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: VLLM_HOST_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- range $key := .pod.keys }}
  - name: {{ eq $key "hf-token" | ternary "HF_TOKEN" (print "BATON_SECURITY__" ($key | upper | replace "-" "_")) }}
    valueFrom:
      secretKeyRef:
        name: {{ include "baton.secretName" $ | quote }}
        key: {{ $key }}
        optional: {{ has $key (list "tenants" "hf-token") }}
  {{- end }}
  {{- range $name, $value := mergeOverwrite $env (.own.env | default dict) }}
  - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
volumeMounts:
  - {name: config, mountPath: /etc/baton, readOnly: true}
  - {name: scratch, mountPath: /tmp}
  {{- if .isWorker }}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- end }}
  {{- if .readsModel }}
  - {name: models, mountPath: /models, readOnly: {{ not .isWorker }}}
  {{- end }}
  {{- if $.Values.tls.existingSecret }}
  - {name: tls, mountPath: /etc/baton-tls, readOnly: true}
  {{- end }}
{{- end }}

{{- define "baton.modelVolume" -}}
{{- with .Values.model }}
{{- if .existingClaim -}}
persistentVolumeClaim: {claimName: {{ quote .existingClaim }}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: Directory}
{{- else if .size -}}
persistentVolumeClaim: {claimName: {{ include "baton.name" (list $ "models") }}}
{{- else -}}
emptyDir: {}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ port). The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "baton.grpcProbe" -}}
{{ (first .).Values.tls.existingSecret | empty | ternary "grpc" "tcpSocket" }}: {port: {{ last . }}}
timeoutSeconds: 5
{{- end }}

{{/* Takes the dictionary of baton.pod, with `replicas` and `strategy` where they are set. */}}
{{- define "baton.deployment" -}}
{{- $self := list .root .component -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $self | nindent 2 }}
spec:
  {{- with pick . "replicas" "strategy" "progressDeadlineSeconds" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  template:
    {{- include "baton.pod" . | nindent 4 }}
{{- end }}
