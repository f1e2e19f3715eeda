# Lets optimizer-service apply Tuned profiles for benchmarks in TRIMTAB_TRUSTED_NAMESPACES.
# It needs OpenShift's Node Tuning Operator. docs/kubernetes.md has the rest.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-node-tuning
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-node-tuning
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-node-tuning}
subjects:
  - {kind: ServiceAccount, name: optimizer-service, namespace: trimtab-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: trimtab-node-tuning
  namespace: openshift-cluster-node-tuning-operator
rules:
  - apiGroups: [tuned.openshift.io]
    resources: [tuneds]
    verbs: [create]
  - apiGroups: [tuned.openshift.io]
    resources: [tuneds]
    resourceNames: [auto-tuned]
    verbs: [get, delete]
  - apiGroups: [tuned.openshift.io]
    resources: [profiles]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: trimtab-node-tuning
  namespace: openshift-cluster-node-tuning-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: trimtab-node-tuning}
subjects:
  - {kind: ServiceAccount, name: optimizer-service, namespace: trimtab-system}
