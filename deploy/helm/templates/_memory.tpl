{{/* A Kubernetes quantity of memory, in whole MiB and rounded up. */}}
{{- define "baton.mebibytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $text := toString . }}
{{- $unit := regexFind "[a-zA-Z]*$" $text }}
{{- if not (and (hasKey $units $unit) (regexMatch "^[0-9.]+(e\\+?[0-9]+)?[a-zA-Z]*$" $text)) }}
  {{- fail (printf "%q is not an amount of memory, such as 256Gi" $text) }}
{{- end }}
{{- divf (mulf (trimSuffix $unit $text) (get $units $unit)) 1048576 | ceil | int64 }}
{{- end }}

{{/* Each rank's host tier in MiB. It takes a pool's values. */}}
{{- define "baton.hostCacheMiB" -}}
{{- mulf (.hostCacheGiB | default 0) 1024 | ceil | int64 }}
{{- end }}

{{/* A worker pod's resources as YAML, with its GPUs and its ranks' host tiers. It takes the same. */}}
{{- define "baton.workerResources" -}}
{{- $resources := deepCopy (.resources | default dict) }}
{{- $numRanks := div (mul .tensorParallel (.pipelineParallel | default 1) .dataParallel) .nodes }}
{{- with mul $numRanks (include "baton.hostCacheMiB" .) }}
  {{- $tiers := . }}
  {{- /* With only a limit, Kubernetes requests as much. */}}
  {{- $resources = merge $resources (dict "requests" (dict "memory" (dig "limits" "memory" "0" $resources))) }}
  {{- range $amounts := pick $resources "requests" "limits" }}
    {{- if hasKey $amounts "memory" }}
      {{- $_ := set $amounts "memory" (printf "%dMi" (add (include "baton.mebibytes" $amounts.memory) $tiers)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- with .gpuResource }}
  {{- $resources = merge $resources (dict "limits" (dict . $numRanks)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
