{{- define "baton.worker" -}}
{{- $ := first . }}
{{- $pool := include "baton.values" . | fromYaml -}}
component: {{ last . }}
args:
  - {{ last . }}
  - --name=$(POD_NAME)
  {{- if gt (int $pool.nodes) 1 }}
  - "--"
  - --nnodes={{ $pool.nodes }}
  - --node-rank=$(LWS_WORKER_INDEX)
  - --master-addr=$(LWS_LEADER_ADDRESS)
  {{- end }}
replicas: {{ $pool.replicas }}
strategy:
  rollingUpdate: {maxSurge: {{ $pool.maxSurge }}, maxUnavailable: {{ empty $pool.maxSurge | ternary 1 0 }}}
progressDeadlineSeconds: {{ include "baton.progressDeadline" $ }}
keys: [cluster-secret, hf-token]
movesState: true
graceSeconds: {{ add $pool.drainSeconds 15 }}
resources:
  {{- include "baton.workerResources" $pool | nindent 2 }}
{{- if include "baton.downloadsModel" $ }}
# No probe's clock runs during the download. Pods that share the volume share the work.
initContainer:
  name: download
  command:
    - hf
    - download
    - {{ quote $.Values.model.name }}
    {{- with $.Values.model.revision }}
    - {{ print "--revision=" . | quote }}
    {{- end }}
{{- end }}
# The port opens once the model is loaded. A worker whose engine hangs exits by itself, so there
# is no liveness probe to mistake a long prefill for a hang.
probes:
  startupProbe:
    {{- include "baton.grpcProbe" (list $ 8100) | nindent 4 }}
    periodSeconds: 5
    failureThreshold: {{ div (add $.Values.model.loadSeconds 4) 5 }}
  readinessProbe:
    {{- include "baton.grpcProbe" (list $ 8100) | nindent 4 }}
    periodSeconds: 10
    # A draining worker fails this probe, and routers drop an unready pod that is not terminating,
    # as the other pods of a draining group are not.
    failureThreshold: {{ add (div $pool.drainSeconds 10) 3 }}
{{- end }}

{{- range $role := splitList " " (include "baton.pools" .) }}
{{- $pool := get $.Values $role }}
{{- $pod := set (include "baton.worker" (list $ $role) | fromYaml) "root" $ }}
---
{{- if eq (int $pool.nodes) 1 }}
{{ include "baton.deployment" $pod }}
{{- else }}
{{ include "baton.workload" (list $ $role "leaderworkerset.x-k8s.io/v1" "LeaderWorkerSet" $pool.replicas) }}
  # The leader cannot become ready alone.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $pod.strategy.rollingUpdate }}
  leaderWorkerTemplate:
    size: {{ $pool.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    {{- if eq (int $pool.dataParallel) 1 }}
    {{- /* One engine: the leader serves, and the others only run its ranks. */}}
    leaderTemplate:
      {{- include "baton.pod" $pod | nindent 6 }}
    {{- $pod = omit $pod "probes" }}
    {{- end }}
    workerTemplate:
      {{- include "baton.pod" $pod | nindent 6 }}
{{- end }}
{{- end }}
