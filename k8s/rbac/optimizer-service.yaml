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
  # Its own kinds. It writes those that are submitted with `trimtab apply`, and the Trials.
  - apiGroups: [morphling.kubedl.io, tuning.kubedl.io]
    resources: [profilingexperiments, llmserviceversions, trials]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [morphling.kubedl.io, tuning.kubedl.io]
    resources: [profilingexperiments/status, llmserviceversions/status, trials/status]
    verbs: [update]
  - apiGroups: [cpe.cogadvisor.io]
    resources: [benchmarks, benchmarkoperators]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [cpe.cogadvisor.io]
    resources: [benchmarks/status, benchmarkoperators/status]
    verbs: [update, patch]
  # What trials are made of.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [kubeflow.org]
    resources: [mpijobs, pytorchjobs, tfjobs]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [ripsaw.cloudbulldozer.io]
    resources: [benchmarks]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # When a Service leads to its pod, and why a Job gets no pod.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Whether a trial's pods have gone because their namespace is being deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [build.openshift.io]
    resources: [builds]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-optimizer-service
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: trimtab-optimizer-service}
subjects:
  - {kind: ServiceAccount, name: optimizer-service}
---
# Whoever may edit a namespace may run pods in it anyway, and so may submit experiments there.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-experiments-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [morphling.kubedl.io, tuning.kubedl.io]
    resources: [profilingexperiments, llmserviceversions, trials]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [cpe.cogadvisor.io]
    resources: [benchmarks]
    verbs: [create, update, patch, delete, deletecollection]
---
# A BenchmarkOperator is left out of both, since it may install things and hold a password.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: trimtab-experiments-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [morphling.kubedl.io, tuning.kubedl.io]
    resources: [profilingexperiments, llmserviceversions, trials]
    verbs: [get, list, watch]
  - apiGroups: [cpe.cogadvisor.io]
    resources: [benchmarks]
    verbs: [get, list, watch]
---
# The secrets in experiments' manifests, which are kept out of MongoDB.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: optimizer-service
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: optimizer-service
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: optimizer-service}
subjects:
  - {kind: ServiceAccount, name: optimizer-service}
