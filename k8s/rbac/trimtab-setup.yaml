apiVersion: v1
kind: ServiceAccount
metadata:
  name: trimtab-setup
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trimtab-setup
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [trimtab-secrets]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trimtab-setup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab-setup}
subjects:
  - {kind: ServiceAccount, name: trimtab-setup}
