# This folder is a Helm chart as well as a kustomization. The chart has no manifests of its own:
# templates/ reads those that kustomization.yaml lists, and changes what values.yaml says.
apiVersion: v2
name: trimtab
description: Tells you why an ML job is slow, what resources it needs and which configuration runs it best.
type: application
version: 0.1.0
appVersion: 0.1.0
# For the matchConditions of the admission webhook.
kubeVersion: ">=1.28.0-0"
