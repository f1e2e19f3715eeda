# What the four services have, and the console has not.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: TRIMTAB_MONGO_URL
              valueFrom: {secretKeyRef: {name: trimtab-secrets, key: mongo-url}}
            - name: TRIMTAB_NATS_URL
              valueFrom: {secretKeyRef: {name: trimtab-secrets, key: nats-url}}
