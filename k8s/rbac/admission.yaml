apiVersion: v1
kind: ServiceAccount
metadata:
  name: brain-service
---
# The services with compatible APIs find a caller's pod by its address, and see whether its
# namespace has the label trimtab/compatible-apis=true.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-admission
rules:
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-admission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-admission}
subjects:
  - {kind: ServiceAccount, name: switch-service}
  - {kind: ServiceAccount, name: brain-service}
  - {kind: ServiceAccount, name: optimizer-service}
