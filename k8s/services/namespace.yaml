apiVersion: v1
kind: Namespace
metadata:
  name: trimtab-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
