{{/* What the values change. Each template changes the `object` that it is given. */}}

{{/* Any Deployment, StatefulSet or Job. */}}
{{- define "trimtab.pods" }}
  {{- $values := .root.Values }}
  {{- $pod := .object.spec.template.spec }}
  {{- range $container := $pod.containers }}
    {{- if hasPrefix "trimtab:" $container.image }}
      {{- $_ := set $container "image" (print $values.image.repository ":" $values.image.tag) }}
      {{- with $values.image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
    {{- end }}
  {{- end }}
  {{- range $values.image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append (default list $pod.imagePullSecrets) (dict "name" .)) }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" }}
    {{- with get $values $key }}{{ $_ := set $pod $key . }}{{ end }}
  {{- end }}
{{- end }}

{{/* Gives the first container `settings` and `resources`. */}}
{{- define "trimtab.container" }}
  {{- $variables := list }}
  {{- range $name, $value := .settings }}
    {{- if kindIs "map" $value }}
      {{- $variables = append $variables (dict "name" $name "valueFrom" $value) }}
    {{- else }}
      {{- /* JSON writes a large number in full, where toString would give it an exponent. */}}
      {{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
      {{- $variables = append $variables (dict "name" $name "value" $text) }}
    {{- end }}
  {{- end }}
  {{- $patch := dict "resources" (default dict .resources) }}
  {{- with $variables }}{{ $_ := set $patch "env" . }}{{ end }}
  {{- include "trimtab.merge" (dict "into" (first .object.spec.template.spec.containers) "patch" $patch) }}
{{- end }}

{{- define "trimtab.Deployment" }}
  {{- $values := .root.Values }}
  {{- $object := .object }}
  {{- $own := default dict (get $values.processes $object.metadata.name) }}
  {{- $_ := set $object.spec "replicas" (ternary $own.replicas $values.replicas (hasKey $own "replicas")) }}
  {{- with $values.podAnnotations }}{{ $_ := set $object.spec.template.metadata "annotations" . }}{{ end }}
  {{- $pod := $object.spec.template.spec }}
  {{- range $variable := (first $pod.containers).env }}
    {{- $server := get (dict "TRIMTAB_MONGO_URL" $values.mongodb "TRIMTAB_NATS_URL" $values.nats) $variable.name }}
    {{- with and $server $server.existingSecret }}
      {{- $_ := set $variable.valueFrom.secretKeyRef "name" . }}
    {{- end }}
  {{- end }}
  {{- $settings := dict }}
  {{- if $values.tls.secret }}
    {{- include "trimtab.patch" (dict "files" .root.Files "folder" "overlays/tls" "objects" (list $object)) }}
    {{- range $pod.volumes }}
      {{- if eq .name "tls" }}{{ $_ := set .secret "secretName" $values.tls.secret }}{{ end }}
    {{- end }}
    {{- if $values.tls.mutual }}{{ $_ := set $settings "TRIMTAB_TLS_CLIENT_CA_FILE" "/run/tls/ca.crt" }}{{ end }}
  {{- else if $values.tls.mutual }}
    {{- fail "tls.mutual: needs tls.secret as well" }}
  {{- end }}
  {{- range $name, $value := $values.settings }}{{ $_ := set $settings $name $value }}{{ end }}
  {{- range $name, $value := $own.settings }}{{ $_ := set $settings $name $value }}{{ end }}
  {{- include "trimtab.container" (dict "object" $object "settings" $settings "resources" $own.resources) }}
{{- end }}

{{- define "trimtab.StatefulSet" }}
  {{- $own := get .root.Values .object.metadata.name }}
  {{- $claim := (first .object.spec.volumeClaimTemplates).spec }}
  {{- $server := first .object.spec.template.spec.containers }}
  {{- with $own.image }}{{ $_ := set $server "image" . }}{{ end }}
  {{- with $own.storage }}{{ $_ := set $claim.resources.requests "storage" . }}{{ end }}
  {{- with $own.storageClass }}{{ $_ := set $claim "storageClassName" . }}{{ end }}
  {{- include "trimtab.container" (dict "object" .object "resources" $own.resources) }}
{{- end }}

{{/* A Job cannot be edited, and Helm waits in vain for one that deletes itself. So each has its own name. */}}
{{- define "trimtab.Job" }}
  {{- $own := default dict (get .root.Values.processes .object.metadata.name) }}
  {{- include "trimtab.container" (dict "object" .object "settings" $own.settings "resources" $own.resources) }}
  {{- if not .root.Values.injection.enabled }}
    {{- $_ := unset (first .object.spec.template.spec.containers) "args" }}
  {{- end }}
  {{- $_ := unset .object.spec "ttlSecondsAfterFinished" }}
  {{- $version := print .root.Release.Revision .root.Chart.Version (toJson .object.spec) | sha256sum | trunc 8 }}
  {{- $_ := set .object.metadata "name" (print .object.metadata.name "-" $version) }}
{{- end }}

{{/* Helm leaves the volumes at an uninstall, and MongoDB's data admits only the password in here. */}}
{{- define "trimtab.Secret" }}
  {{- $_ := set .object.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
