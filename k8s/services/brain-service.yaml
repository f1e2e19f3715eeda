# The patches in kustomization.yaml add what the processes share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: brain-service
  labels:
    app.kubernetes.io/name: brain-service
    app.kubernetes.io/component: service
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: brain-service}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: brain-service
        app.kubernetes.io/component: service
    spec:
      serviceAccountName: brain-service
      containers:
        - name: main
          command: [brain-service]
          env:
            - {name: TRIMTAB_KUBERNETES, value: "true"}
          ports:
            - {name: brain, containerPort: 50001}
            - {name: http, containerPort: 8904}
          resources:
            requests: {cpu: 25m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: brain-service
  labels: {app.kubernetes.io/name: brain-service}
spec:
  selector: {app.kubernetes.io/name: brain-service}
  ports:
    - {name: brain, port: 50001}
    - {name: http, port: 8904}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: brain-service
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: brain-service}
