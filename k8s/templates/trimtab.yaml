{{- $namespace := .Release.Namespace }}
{{- $found := dict "objects" list }}
{{- include "trimtab.load" (dict "files" .Files "folder" "services" "found" $found) }}
{{- include "trimtab.load" (dict "files" .Files "folder" "servers" "found" $found) }}

{{- /* Kinds, names, and both with a slash between. */}}
{{- $leftOut := list "Namespace" }}
{{- if not .Values.networkPolicies }}{{ $leftOut = append $leftOut "NetworkPolicy" }}{{ end }}
{{- if .Values.mongodb.existingSecret }}{{ $leftOut = append $leftOut "mongodb" }}{{ end }}
{{- if .Values.nats.existingSecret }}{{ $leftOut = append $leftOut "nats" }}{{ end }}
{{- if not .Values.injection.enabled }}
  {{- $leftOut = concat $leftOut (list "trimtab-inject" "trimtab-webhook" "NetworkPolicy/webhook") }}
  {{- $leftOut = concat $leftOut (list "ClusterRole/trimtab-setup" "ClusterRoleBinding/trimtab-setup") }}
{{- end }}

{{- /* What belongs to the whole cluster is named after any namespace but the usual one. */}}
{{- $suffix := ternary "" (print "-" $namespace) (eq $namespace "trimtab-system") }}

{{- range $object := $found.objects }}
  {{- $kind := $object.kind }}
  {{- $name := $object.metadata.name }}
  {{- if not (or (has $kind $leftOut) (has $name $leftOut) (has (print $kind "/" $name) $leftOut)) }}
    {{- if or (hasPrefix "Cluster" $kind) (hasSuffix "WebhookConfiguration" $kind) }}
      {{- if ne $name "trimtab-inject" }}{{ $_ := set $object.metadata "name" (print $name $suffix) }}{{ end }}
      {{- with $object.roleRef }}{{ $_ := set . "name" (print .name $suffix) }}{{ end }}
    {{- else }}
      {{- $_ := set $object.metadata "namespace" "trimtab-system" }}
    {{- end }}
    {{- range $object.subjects }}{{ $_ := set . "namespace" "trimtab-system" }}{{ end }}
    {{- /* The shipped text is renamed before the values are put in, which stay as they are. */}}
    {{- $text := toYaml $object | replace "trimtab-inject" (print "trimtab-inject" $suffix) }}
    {{- $text = regexReplaceAll "(?m) trimtab-system$" $text (print " " (quote $namespace)) }}
    {{- $object = fromYaml $text }}
    {{- $given := dict "root" $ "object" $object }}
    {{- if has $kind (list "Deployment" "StatefulSet" "Job") }}{{ include "trimtab.pods" $given }}{{ end }}
    {{- if has $kind (list "Deployment" "StatefulSet" "Job" "Secret") }}
      {{- include (print "trimtab." $kind) $given }}
    {{- end }}
---
{{ toYaml $object }}
  {{- end }}
{{- end }}
