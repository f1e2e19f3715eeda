# All of Trimtab, with a MongoDB and a NATS of its own: `kubectl apply -k k8s`.
# docs/deployment.md has the rest.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - services
  - servers
images:
  # Add `newName`, and change the tag, to pull the image from your registry.
  - name: trimtab
    newTag: dev
