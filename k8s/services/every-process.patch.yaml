# What the five Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  replicas: 2
  template:
    spec:
      # Its variables, such as TRIMTAB_PORT, would read as our settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/part-of: trimtab}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: main
          image: trimtab:dev
          env:
            - {name: TRIMTAB_LISTEN_HOST, value: 0.0.0.0}
            - {name: TRIMTAB_HOST, value: trimtab}
            - {name: TRIMTAB_SECRETS_DIR, value: /run/secrets/trimtab}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Calls keep arriving until every node has heard that the pod is leaving.
            preStop: {exec: {command: [sleep, "2"]}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /run/secrets/trimtab, readOnly: true}
            - {name: home, mountPath: /var/lib/trimtab}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # Naming the keys also holds the pod back until the Job has made them.
        - name: tokens
          secret:
            secretName: trimtab-secrets
            items:
              - {key: admin-token, path: admin-token}
              - {key: trainer-token, path: trainer-token}
              - {key: reader-token, path: reader-token}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
