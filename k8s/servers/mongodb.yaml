apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mongodb
spec:
  serviceName: mongodb
  selector:
    matchLabels: {app.kubernetes.io/name: mongodb}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mongodb}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mongodb
          image: mongo:8.0
          command: [mongod, --auth, --bind_ip_all, --quiet, --wiredTigerCacheSizeGB=0.5]
          env:
            # The image sets this to 0, with which MongoDB stops at once on Linux 6.19 or later.
            - {name: GLIBC_TUNABLES, value: glibc.pthread.rseq=1}
          ports:
            - {name: mongodb, containerPort: 27017}
          startupProbe:
            tcpSocket: {port: mongodb}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            tcpSocket: {port: mongodb}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            tcpSocket: {port: mongodb}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data/db}
            - {name: tmp, mountPath: /tmp}
        # The first user can be made only from the server's own loopback. Then this one sleeps.
        - name: user
          image: trimtab:dev
          command:
            - sh
            - -ec
            - |
              trap exit TERM
              trimtab-setup mongodb /run/secrets/trimtab/mongo-url
              sleep infinity & wait
          resources:
            requests: {cpu: 1m, memory: 16Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: login, mountPath: /run/secrets/trimtab, readOnly: true}
      volumes:
        - name: login
          secret:
            secretName: trimtab-secrets
            items:
              - {key: mongo-url, path: mongo-url}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mongodb
spec:
  selector: {app.kubernetes.io/name: mongodb}
  ports:
    - {name: mongodb, port: 27017}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mongodb
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mongodb}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: trimtab, app.kubernetes.io/component: service}
      ports:
        - port: mongodb
