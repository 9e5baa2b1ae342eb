{{/*
The pod template of every component. It takes a dictionary:
  root, component
  args, env, probes       for the container
  keys                    the Secret's keys that it reads at its start
  watchesKeys             whether it has the clients' keys as files, which the kubelet keeps current
  tracePath               where it records traffic
  graceSeconds
  resources               in place of those in the values
  tolerations             unless the values have some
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
{{- $readsModel := or $isWorker (and (eq .component "gateway") (include "baton.gatewayMountsModels" $)) }}
{{- $kernelVolume := and $isWorker (include "baton.kernelVolume" $) }}
{{- $network := and .movesState $.Values.network | default dict }}
{{- $resources := .resources | default $own.resources | default dict }}
{{- if $usesRdma }}
  {{- $resources = merge $resources (dict "limits" (dict $.Values.rdma.resource $.Values.rdma.count)) }}
{{- end }}
{{- $container := dict "self" $self "own" $own "pod" . "isWorker" $isWorker "usesRdma" $usesRdma "isRoot" $isRoot "readsModel" $readsModel "keepsKernels" $kernelVolume -}}
metadata:
  labels:
    {{- include "baton.selector" $self | nindent 4 }}
  annotations:
    {{- /* Routers take new admission settings from the mounted file, with no restart. */}}
    checksum/config: {{ omit (include "baton.config" $self | fromYaml) "admission" | toYaml | sha256sum | quote }}
    {{- $annotations := deepCopy ($own.podAnnotations | default dict) }}
    {{- with $network.attachments }}
      {{- $annotations = merge $annotations (dict "k8s.v1.cni.cncf.io/networks" (join "," .)) }}
    {{- end }}
    {{- with $annotations }}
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
  {{- if $network.host }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  terminationGracePeriodSeconds: {{ .graceSeconds | default 30 }}
  securityContext:
    seccompProfile: {type: RuntimeDefault}
    {{- /* Only root keeps IPC_LOCK, and can be sure to write to a shared model volume. */}}
    {{- if not $isRoot }}
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    {{- end }}
    {{- if $own.traceClaim }}
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    {{- end }}
  {{- include "baton.pullSecrets" $ | nindent 2 }}
  {{- with pick (merge $own (pick . "tolerations")) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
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
      {{- include "baton.modelVolume" (list $ (not $isWorker)) | nindent 6 }}
    {{- end }}
    {{- if .watchesKeys }}
    - name: keys
      projected:
        sources:
          - secret:
              name: {{ include "baton.secretName" $ | quote }}
              items: [{key: api-key, path: api-key}, {key: admin-key, path: admin-key}]
          - secret:
              name: {{ include "baton.secretName" $ | quote }}
              items: [{key: tenants, path: tenants}]
              optional: true
    {{- end }}
    {{- if .tracePath }}
    - name: traces
      {{- with $own.traceClaim }}
      persistentVolumeClaim: {claimName: {{ quote . }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- with $kernelVolume }}
    - name: kernels
      {{ . }}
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
{{- $hubCache := or .isWorker $.Values.model.offline | empty | ternary "/tmp/hub" "/models/huggingface/hub" }}
{{- $env := dict "BATON_CONFIG" "/etc/baton/config.yaml" "HOME" "/tmp" "USER" "baton" "HF_HUB_CACHE" $hubCache }}
{{- if and (include "baton.isHubModel" $) .readsModel (not .isWorker) }}
  {{- $_ := set $env "BATON_MODEL_CACHE" "/models/huggingface/hub" }}
{{- end }}
{{- if .pod.watchesKeys }}
  {{- $_ := set $env "BATON_SECURITY__KEYS_PATH" "/etc/baton-keys" }}
{{- end }}
{{- if $.Values.model.offline }}
  {{- $_ := set $env "HF_HUB_OFFLINE" "1" }}
{{- end }}
{{- if .keepsKernels }}
  {{- /* Most compilers cache under HOME, and these under /tmp. The hub's token and code stay there. */}}
  {{- $_ := set $env "HOME" "/kernels" }}
  {{- $_ := set $env "TORCHINDUCTOR_CACHE_DIR" "/kernels/inductor" }}
  {{- $_ := set $env "CUTE_DSL_CACHE_DIR" "/kernels/cute" }}
  {{- $_ := set $env "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR" "/kernels/flash-attention" }}
  {{- $_ := set $env "HF_HOME" "/tmp/huggingface" }}
{{- end }}
{{- if not .isWorker }}
  {{- /* The image asks NVIDIA's runtime for every GPU of the node. */}}
  {{- $_ := set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end }}
{{- include "baton.image" $ }}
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
        optional: {{ eq $key "hf-token" }}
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
  {{- if .pod.watchesKeys }}
  - {name: keys, mountPath: /etc/baton-keys, readOnly: true}
  {{- end }}
  {{- with .pod.tracePath }}
  - {name: traces, mountPath: {{ quote . }}}
  {{- end }}
  {{- if .keepsKernels }}
  - {name: kernels, mountPath: /kernels}
  {{- end }}
  {{- if $.Values.tls.existingSecret }}
  - {name: tls, mountPath: /etc/baton-tls, readOnly: true}
  {{- end }}
{{- end }}

{{- define "baton.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "baton.pullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ port). The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "baton.grpcProbe" -}}
{{ (first .).Values.tls.existingSecret | empty | ternary "grpc" "tcpSocket" }}: {port: {{ last . }}}
timeoutSeconds: 5
{{- end }}

{{/* Takes the dictionary of baton.pod, with `replicas`, `strategy` and `progressDeadlineSeconds`. */}}
{{- define "baton.deployment" -}}
{{- $self := list .root .component }}
{{- include "baton.workload" (list .root .component "apps/v1" "Deployment" .replicas) }}
  {{- with pick . "strategy" "progressDeadlineSeconds" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "baton.selector" $self | nindent 6 }}
  template:
    {{- include "baton.pod" . | nindent 4 }}
{{- end }}
