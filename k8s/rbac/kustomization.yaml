# The console has no account: it never calls the Kubernetes API.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - trimtab-setup.yaml
  - metrics-collector.yaml
  - switch-service.yaml
  - optimizer-service.yaml
  - admission.yaml
