# The patches in kustomization.yaml add what the processes share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: metrics-collector
  labels:
    app.kubernetes.io/name: metrics-collector
    app.kubernetes.io/component: service
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: metrics-collector}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: metrics-collector
        app.kubernetes.io/component: service
    spec:
      serviceAccountName: metrics-collector
      containers:
        - name: main
          command: [metrics-collector]
          env:
            - {name: TRIMTAB_KUBERNETES, value: "true"}
            - {name: TRIMTAB_WEBHOOK_CERTIFICATE_DIR, value: /run/webhook}
          ports:
            - {name: collector, containerPort: 8900}
            - {name: http, containerPort: 8901}
            - {name: webhook, containerPort: 8905}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: webhook, mountPath: /run/webhook, readOnly: true}
      volumes:
        - name: webhook
          secret:
            secretName: trimtab-secrets
            items:
              - {key: webhook.crt, path: webhook.crt}
              - {key: webhook.key, path: webhook.key}
---
apiVersion: v1
kind: Service
metadata:
  name: metrics-collector
  labels: {app.kubernetes.io/name: metrics-collector}
spec:
  selector: {app.kubernetes.io/name: metrics-collector}
  ports:
    - {name: collector, port: 8900}
    - {name: http, port: 8901}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: metrics-collector
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: metrics-collector}
