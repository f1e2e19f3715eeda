# Turns on TLS, with ca.crt, tls.crt and tls.key from ./tls. docs/security.md has the rest.
x-tls: &tls
  environment:
    TRIMTAB_TLS_CA_FILE: /run/tls/ca.crt
    TRIMTAB_TLS_CERT_FILE: /run/tls/tls.crt
    TRIMTAB_TLS_KEY_FILE: /run/tls/tls.key
    # For mutual TLS:
    # TRIMTAB_TLS_CLIENT_CA_FILE: /run/tls/ca.crt
  volumes:
    - ./tls:/run/tls:ro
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
