# The patches in kustomization.yaml add what the processes share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: optimizer-service
  labels:
    app.kubernetes.io/name: optimizer-service
    app.kubernetes.io/component: service
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: optimizer-service}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: optimizer-service
        app.kubernetes.io/component: service
    spec:
      serviceAccountName: optimizer-service
      containers:
        - name: main
          command: [optimizer-service]
          env:
            - {name: TRIMTAB_KUBERNETES, value: "true"}
            - {name: TRIMTAB_RUNNER, value: kubernetes}
          ports:
            - {name: optimizer, containerPort: 9996}
            - {name: results, containerPort: 6799}
            - {name: katib, containerPort: 6789}
            - {name: http, containerPort: 8902}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: search-space, mountPath: /etc/search-space, readOnly: true}
      volumes:
        - name: search-space
          configMap: {name: node-tuning-search-space, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: optimizer-service
  labels: {app.kubernetes.io/name: optimizer-service}
spec:
  selector: {app.kubernetes.io/name: optimizer-service}
  ports:
    - {name: optimizer, port: 9996}
    - {name: results, port: 6799}
    - {name: katib, port: 6789}
    - {name: http, port: 8902}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: optimizer-service
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: optimizer-service}
