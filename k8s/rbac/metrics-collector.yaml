apiVersion: v1
kind: ServiceAccount
metadata:
  name: metrics-collector
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-metrics-collector
rules:
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-metrics-collector
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-metrics-collector}
subjects:
  - {kind: ServiceAccount, name: metrics-collector}
