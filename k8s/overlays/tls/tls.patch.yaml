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
            - {name: TRIMTAB_TLS_CA_FILE, value: /run/tls/ca.crt}
            - {name: TRIMTAB_TLS_CERT_FILE, value: /run/tls/tls.crt}
            - {name: TRIMTAB_TLS_KEY_FILE, value: /run/tls/tls.key}
            # For mutual TLS:
            # - {name: TRIMTAB_TLS_CLIENT_CA_FILE, value: /run/tls/ca.crt}
          # The kubelet neither checks a certificate nor shows one, and these routes ask for none.
          startupProbe: {httpGet: {scheme: HTTPS}}
          livenessProbe: {httpGet: {scheme: HTTPS}}
          readinessProbe: {httpGet: {scheme: HTTPS}}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: trimtab-tls}}
