# Nothing reaches our pods but what a policy allows. None allows the console, which is reached by
# port forwarding: add one for your ingress controller.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: trimtab}
  policyTypes: [Ingress]
---
# Trainers, trials and Prometheus may be in any namespace. Narrow the selector if yours are not.
# The services themselves refuse a pod that has no token, unless its namespace has the label
# trimtab/compatible-apis=true or it is a trial that saves its own result.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: apis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: trimtab
      app.kubernetes.io/component: service
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector: {}
      ports:
        - port: collector
        - port: switch
        - port: brain
        - port: optimizer
        - port: results
        - port: katib
        - port: http
