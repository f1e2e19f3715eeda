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
    verbs: [list, watch]
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, mpijobs], verbs: [list, watch]}
  - {apiGroups: [elastic.iml.github.io], resources: [elasticjobs], verbs: [list, watch]}
  - {apiGroups: [mindxdl.gitee.com], resources: [ascendjobs], verbs: [list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayjobs, rayclusters], verbs: [list, watch]}
  # An annotated pod shows its service account's token.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-metrics-collector
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-metrics-collector}
subjects:
  - {kind: ServiceAccount, name: metrics-collector}
---
# The kubelets are shown this account's tokens in place of the collector's, so that a node, or
# something that poses as one, gains nothing but other nodes' usage figures.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubelet-reader
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-kubelet-reader
rules:
  - {apiGroups: [""], resources: [nodes/stats], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-kubelet-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-kubelet-reader}
subjects:
  - {kind: ServiceAccount, name: kubelet-reader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: metrics-collector
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [kubelet-reader]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: metrics-collector
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: metrics-collector}
subjects:
  - {kind: ServiceAccount, name: metrics-collector}
