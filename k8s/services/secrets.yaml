# The Job fills in the keys that are missing, and keeps those that are there. It also tells the
# API server the admission webhook's certificate.
apiVersion: v1
kind: Secret
metadata:
  name: trimtab-secrets
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trimtab-setup
  annotations: {trimtab/ignore: "true"}
spec:
  # A Job cannot be edited, so it must be gone before a newer version is applied.
  ttlSecondsAfterFinished: 0
  backoffLimit: 20
  template:
    spec:
      serviceAccountName: trimtab-setup
      restartPolicy: OnFailure
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: trimtab:dev
          command: [trimtab-setup, secret, $(POD_NAMESPACE), trimtab-secrets]
          args: [--webhook=trimtab-inject]
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          resources:
            requests: {cpu: 25m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory}
