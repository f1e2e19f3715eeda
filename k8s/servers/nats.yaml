apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  serviceName: nats
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nats
          image: nats:2-alpine
          command: [nats-server, --config=/run/secrets/trimtab/nats.conf, --js, --store_dir=/data]
          ports:
            - {name: nats, containerPort: 4222}
          startupProbe:
            tcpSocket: {port: nats}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            tcpSocket: {port: nats}
            timeoutSeconds: 10
            failureThreshold: 6
          # The monitoring port takes no login, so it listens on loopback only.
          readinessProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 25m, memory: 64Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /run/secrets/trimtab, readOnly: true}
      volumes:
        - name: config
          secret:
            secretName: trimtab-secrets
            items:
              - {key: nats.conf, path: nats.conf}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: nats, port: 4222}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nats}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: trimtab, app.kubernetes.io/component: service}
        # Programs that use one of the limited logins.
        - namespaceSelector:
            matchLabels: {trimtab/nats-client: "true"}
      ports:
        - port: nats
