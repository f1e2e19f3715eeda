{{- /* As crds/legacy/kustomization.yaml does. Like Helm's own CRDs, they outlive an uninstall. */}}
{{- if .Values.formerMorphlingGroup }}
  {{- range $path, $_ := .Files.Glob "crds/morphling/*.yaml" }}
    {{- $crd := $.Files.Get $path | fromYaml }}
    {{- $_ := set $crd.spec "group" "tuning.kubedl.io" }}
    {{- $_ := unset $crd.spec.names "shortNames" }}
    {{- $_ := set $crd.metadata "name" (print $crd.spec.names.plural "." $crd.spec.group) }}
    {{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
---
{{ toYaml $crd }}
  {{- end }}
{{- end }}
