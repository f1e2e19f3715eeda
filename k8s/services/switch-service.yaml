# The patches in kustomization.yaml add what the processes share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: switch-service
  labels:
    app.kubernetes.io/name: switch-service
    app.kubernetes.io/component: service
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: switch-service}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: switch-service
        app.kubernetes.io/component: service
    spec:
      serviceAccountName: switch-service
      containers:
        - name: main
          command: [switch-service]
          env:
            - {name: TRIMTAB_KUBERNETES, value: "true"}
          ports:
            - {name: switch, containerPort: 8899}
            - {name: http, containerPort: 8903}
          resources:
            requests: {cpu: 25m, memory: 128Mi}
            limits: {memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: switch-service
  labels: {app.kubernetes.io/name: switch-service}
spec:
  selector: {app.kubernetes.io/name: switch-service}
  ports:
    - {name: switch, port: 8899}
    - {name: http, port: 8903}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: switch-service
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: switch-service}
