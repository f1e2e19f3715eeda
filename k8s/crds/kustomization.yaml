# The schemas leave nested fields open: optimizer-service checks them, and says in the resource's
# status which field is wrong.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - morphling
  - legacy
  - llmserviceversions.yaml
  - benchmarks.yaml
  - benchmarkoperators.yaml
