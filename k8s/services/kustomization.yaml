# Everything but MongoDB and NATS.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trimtab-system
labels:
  - pairs: {app.kubernetes.io/part-of: trimtab}
    includeTemplates: true
resources:
  - namespace.yaml
  - ../crds
  - ../rbac
  - secrets.yaml
  - metrics-collector.yaml
  - switch-service.yaml
  - brain-service.yaml
  - optimizer-service.yaml
  - trimtab-console.yaml
  - names.yaml
  - webhook.yaml
  - network-policies.yaml
patches:
  - path: every-process.patch.yaml
    target: {kind: Deployment}
  - path: server-logins.patch.yaml
    target: {kind: Deployment, labelSelector: app.kubernetes.io/component=service}
