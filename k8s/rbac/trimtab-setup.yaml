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
---
# It writes the admission webhook's certificate there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-setup
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [trimtab-inject]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-setup
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-setup}
subjects:
  - {kind: ServiceAccount, name: trimtab-setup}
