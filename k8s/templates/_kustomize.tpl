{{/*
As much of Kustomize as our kustomizations use. tests/k8s/test_chart_source.py compares the two.
A template cannot return a value, so each of these changes a map that it is given.
*/}}

{{/* Merges `patch` into `into`. Lists whose items have names are merged by name. */}}
{{- define "trimtab.merge" }}
  {{- $into := .into }}
  {{- range $key, $new := deepCopy .patch }}
    {{- $old := get $into $key }}
    {{- if and (kindIs "map" $old) (kindIs "map" $new) }}
      {{- include "trimtab.merge" (dict "into" $old "patch" $new) }}
    {{- else if and $old (has $key (list "containers" "env" "volumes" "volumeMounts")) }}
      {{- $added := list }}
      {{- range $item := $new }}
        {{- $isNew := true }}
        {{- range $known := $old }}
          {{- if eq $known.name $item.name }}
            {{- $isNew = false }}
            {{- if eq $key "env" }}{{ $_ := unset (unset $known "value") "valueFrom" }}{{ end }}
            {{- include "trimtab.merge" (dict "into" $known "patch" $item) }}
          {{- end }}
        {{- end }}
        {{- if $isNew }}{{ $added = append $added $item }}{{ end }}
      {{- end }}
      {{- $_ := set $into $key (concat $old $added) }}
    {{- else if kindIs "invalid" $new }}
      {{- $_ := unset $into $key }}
    {{- else }}
      {{- $_ := set $into $key $new }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Applies the `patches` of the kustomization in `folder` to `objects`. */}}
{{- define "trimtab.patch" }}
  {{- range $each := (.files.Get (print .folder "/kustomization.yaml") | fromYaml).patches }}
    {{- $patch := $.files.Get (print $.folder "/" $each.path) | fromYaml }}
    {{- $label := splitList "=" (default "=" $each.target.labelSelector) }}
    {{- range $object := $.objects }}
      {{- $value := get (default dict $object.metadata.labels) (first $label) }}
      {{- if and (eq $object.kind $each.target.kind) (eq $value (last $label)) }}
        {{- include "trimtab.merge" (dict "into" $object "patch" (pick $patch "spec")) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* Adds the objects of the kustomization in `folder` to the list `found.objects`. */}}
{{- define "trimtab.load" }}
  {{- $kustomization := .files.Get (print .folder "/kustomization.yaml") | fromYaml }}
  {{- $own := dict "objects" list }}
  {{- range $resource := $kustomization.resources }}
    {{- $path := clean (print $.folder "/" $resource) }}
    {{- if hasSuffix ".yaml" $path }}
      {{- range splitList "\n---\n" (required (print "there is no " $path) ($.files.Get $path)) }}
        {{- $_ := set $own "objects" (append $own.objects (fromYaml .)) }}
      {{- end }}
    {{- else if ne $path "crds" }}
      {{- include "trimtab.load" (dict "files" $.files "folder" $path "found" $own) }}
    {{- end }}
  {{- end }}
  {{- include "trimtab.patch" (dict "files" .files "folder" .folder "objects" $own.objects) }}
  {{- range $labels := $kustomization.labels }}
    {{- $patch := dict "metadata" (dict "labels" $labels.pairs) }}
    {{- range $object := $own.objects }}
      {{- $spec := default dict $object.spec }}
      {{- range compact (concat (list $object $spec.template) (default list $spec.volumeClaimTemplates)) }}
        {{- include "trimtab.merge" (dict "into" . "patch" $patch) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $_ := set .found "objects" (concat .found.objects $own.objects) }}
{{- end }}
