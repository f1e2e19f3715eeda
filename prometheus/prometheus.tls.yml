# prometheus.yml for services that use TLS. The files' paths are those of docker-compose.tls.yml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules/*.yml

scrape_configs:
  # Each service's own metrics. The collector's include every running job's.
  - job_name: trimtab
    authorization: &reader
      # Prometheus 2.42 has no default for this in service discovery.
      type: Bearer
      credentials_file: /run/secrets/trimtab/reader-token
    scheme: https
    tls_config: &tls
      ca_file: /run/tls/ca.crt
      # Shown only to a service that asks for it, as with mutual TLS.
      cert_file: /run/tls/tls.crt
      key_file: /run/tls/tls.key
    static_configs:
      - targets:
          - metrics-collector:8901
          - optimizer-service:8902
          - switch-service:8903
          - brain-service:8904
          - trimtab-console:9091

  # Who runs where: the six det_* gauges.
  - job_name: trimtab-attribution
    metrics_path: /prom/det-state-metrics
    authorization: *reader
    scheme: https
    tls_config: *tls
    static_configs:
      - targets: [metrics-collector:8901]

  # cAdvisor and DCGM on each node. The token goes to discovery alone, never to a node.
  - job_name: trimtab-nodes
    http_sd_configs:
      - url: https://metrics-collector:8901/prom/det-http-sd-config
        refresh_interval: 30s
        authorization: *reader
        tls_config: *tls
    metric_relabel_configs:
      # Matches Docker's, containerd's and systemd's cgroup paths.
      - source_labels: [id]
        regex: '.*[/-]([0-9a-f]{64})(?:\.scope)?'
        target_label: container_runtime_id
      - source_labels: [__name__, UUID]
        regex: DCGM.*;(.*)
        target_label: gpu_uuid
