# Trimtab on a MongoDB and a NATS that you already run. Give it their addresses and logins:
#   kubectl -n trimtab-system create secret generic trimtab-servers \
#     --from-file=mongo-url --from-file=nats-url
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../services
patches:
  - path: server-logins.patch.yaml
    target: {kind: Deployment, labelSelector: app.kubernetes.io/component=service}
images:
  - name: trimtab
    newTag: dev
