# Lets optimizer-service install operators for BenchmarkOperators in TRIMTAB_TRUSTED_NAMESPACES,
# from TRIMTAB_OPERATOR_SOURCES. An operator brings CRDs and cluster roles of its own choosing, so
# nothing less than cluster-admin would do in general. Bind a narrower role if yours need less.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: trimtab-operator-installs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects:
  - {kind: ServiceAccount, name: optimizer-service, namespace: trimtab-system}
