apiVersion: v1
kind: ServiceAccount
metadata:
  name: optimizer-service
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-optimizer-service
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-optimizer-service
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-optimizer-service}
subjects:
  - {kind: ServiceAccount, name: optimizer-service}
