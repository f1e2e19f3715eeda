# One MongoDB and one NATS, each with a volume. overlays/existing-servers leaves them out.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trimtab-system
labels:
  - pairs: {app.kubernetes.io/part-of: trimtab}
    includeTemplates: true
resources:
  - mongodb.yaml
  - nats.yaml
