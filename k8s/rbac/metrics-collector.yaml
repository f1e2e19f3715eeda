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
  # For the kubelet's usage figures. It opens the rest of the kubelet's API too: docs/jobs.md
  # says what that means, and what is lost without this rule.
  - {apiGroups: [""], resources: [nodes/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-metrics-collector
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-metrics-collector}
subjects:
  - {kind: ServiceAccount, name: metrics-collector}
