# The patches in kustomization.yaml add what the processes share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trimtab-console
  labels:
    app.kubernetes.io/name: trimtab-console
    app.kubernetes.io/component: console
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: trimtab-console}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trimtab-console
        app.kubernetes.io/component: console
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          command: [trimtab-console]
          ports:
            - {name: http, containerPort: 9091}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: trimtab-console
  labels: {app.kubernetes.io/name: trimtab-console}
spec:
  selector: {app.kubernetes.io/name: trimtab-console}
  ports:
    - {name: http, port: 9091}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trimtab-console
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: trimtab-console}
