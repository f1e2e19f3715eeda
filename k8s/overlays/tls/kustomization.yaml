# All of Trimtab, with TLS. It needs a Secret with ca.crt, tls.crt and tls.key:
#   kubectl -n trimtab-system create secret generic trimtab-tls --from-file=tls/
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../services
  - ../../servers
patches:
  - path: tls.patch.yaml
    target: {kind: Deployment}
images:
  - name: trimtab
    newTag: dev
