# brain-service and the console have no account: they never call the Kubernetes API.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - trimtab-setup.yaml
  - metrics-collector.yaml
  - switch-service.yaml
  - optimizer-service.yaml
