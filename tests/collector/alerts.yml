# For `promtool test rules`: each alert fires once for two replicas, and not for a healthy job.
rule_files: [../../prometheus/rules/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'trimtab_job_idle{namespace="a",job_name="bad",instance="1"}', values: 1x20}
      - {series: 'trimtab_job_idle{namespace="a",job_name="bad",instance="2"}', values: 1x20}
      - {series: 'trimtab_job_idle{namespace="a",job_name="good"}', values: 1x10 0x10}
      - {series: 'trimtab_job_silent{namespace="a",job_name="bad"}', values: 1x20}
      - {series: 'trimtab_job_silent{namespace="a",job_name="good"}', values: 0x20}
      - {series: 'trimtab_job_memory_bytes{namespace="a",job_name="bad"}', values: 99x20}
      - {series: 'trimtab_job_memory_bytes{namespace="a",job_name="good"}', values: 50x20}
      - {series: 'trimtab_job_requested_memory_bytes{namespace="a",job_name="bad"}', values: 100x20}
      - {series: 'trimtab_job_requested_memory_bytes{namespace="a",job_name="good"}', values: 100x20}
      - {series: 'trimtab_job_slowdown{namespace="a",job_name="bad",cause="hang"}', values: 2x20}
      - {series: 'up{job="trimtab",instance="bad"}', values: 0x20}
      - {series: 'up{job="trimtab-nodes",instance="bad"}', values: 0x20}
      - {series: 'up{job="trimtab",instance="good"}', values: 1x20}
      - {series: 'trimtab_dead_letters_total{instance="bad"}', values: _x15 1x5}
      - {series: 'trimtab_dead_letters_total{instance="good"}', values: 3x20}
    promql_expr_test:
      - expr: count by (alertname, job_name, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrimtabJobIdle",job_name="bad"}', value: 1}
          - {labels: '{alertname="TrimtabJobSilent",job_name="bad"}', value: 1}
          - {labels: '{alertname="TrimtabJobNearMemoryRequest",job_name="bad"}', value: 1}
          - {labels: '{alertname="TrimtabJobSlow",job_name="bad"}', value: 1}
          - {labels: '{alertname="TrimtabServiceDown",instance="bad"}', value: 1}
          - {labels: '{alertname="TrimtabExporterDown",instance="bad"}', value: 1}
          - {labels: '{alertname="TrimtabEventsSetAside",instance="bad"}', value: 1}
