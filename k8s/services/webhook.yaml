# Gives the launcher to pods that have the annotation trimtab/inject, or whose job has it.
# The Job in secrets.yaml adds the caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: trimtab-inject
webhooks:
  - name: inject.trimtab.svc
    admissionReviewVersions: [v1]
    sideEffects: None
    # While Trimtab is down, pods start as they would without it.
    failurePolicy: Ignore
    timeoutSeconds: 3
    clientConfig:
      service: {namespace: trimtab-system, name: trimtab-webhook, path: /inject}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [kube-system, trimtab-system]
    # No other pod waits for Trimtab, or is shown to it here.
    matchConditions:
      - name: annotated-or-of-a-job
        expression: >-
          (has(object.metadata.annotations) && 'trimtab/inject' in object.metadata.annotations) ||
          (has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(
          owner, owner.kind.endsWith('Job') || owner.kind == 'RayCluster'))
---
apiVersion: v1
kind: Service
metadata:
  name: trimtab-webhook
spec:
  selector: {app.kubernetes.io/name: metrics-collector}
  ports:
    - {port: 443, targetPort: webhook}
---
# The API server is in no namespace, and its address differs from cluster to cluster.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: webhook
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: metrics-collector}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: webhook
