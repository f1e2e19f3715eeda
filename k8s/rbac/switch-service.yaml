apiVersion: v1
kind: ServiceAccount
metadata:
  name: switch-service
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-switch-service
rules:
  # The data-trace-JOB ConfigMaps, beside their jobs. RBAC cannot match a name by its prefix.
  # It deletes none, but some clusters let only those who may do so change an object's owner.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  # An annotated pod shows its service account's token.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-switch-service
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-switch-service}
subjects:
  - {kind: ServiceAccount, name: switch-service}
