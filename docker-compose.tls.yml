# Turns on TLS, with ca.crt, tls.crt and tls.key from TRIMTAB_TLS_DIR, by default ./tls.
# With TRIMTAB_MUTUAL_TLS set to anything, callers need a certificate too.
# docs/security.md has the rest.
x-files: &files
  volumes:
    - ${TRIMTAB_TLS_DIR:-./tls}:/run/tls:ro

x-tls: &tls
  <<: *files
  environment:
    TRIMTAB_TLS_CA_FILE: /run/tls/ca.crt
    TRIMTAB_TLS_CERT_FILE: /run/tls/tls.crt
    TRIMTAB_TLS_KEY_FILE: /run/tls/tls.key
    TRIMTAB_TLS_CLIENT_CA_FILE: ${TRIMTAB_MUTUAL_TLS:+/run/tls/ca.crt}
  healthcheck:
    test:
      - CMD
      - bash
      - -c
      - >-
        printf 'GET /readyz HTTP/1.0\r\n\r\n'
        | openssl s_client -quiet -connect 127.0.0.1:$$TRIMTAB_HTTP_PORT 2>/dev/null
        | grep -q '^HTTP/1.. 200'

services:
  metrics-collector: *tls
  switch-service: *tls
  brain-service: *tls
  optimizer-service: *tls
  trimtab-console: *tls

  prometheus:
    <<: *files
    command:
      - --config.file=/etc/prometheus/prometheus.tls.yml
      - --web.config.file=/run/secrets/trimtab/prometheus-web.yml
      - --storage.tsdb.path=/prometheus
    # The group that may read tls.key.
    group_add: ["10001"]
