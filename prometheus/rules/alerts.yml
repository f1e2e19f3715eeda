groups:
  - name: trimtab-jobs
    rules:
      - alert: TrimtabJobIdle
        expr: max by (namespace, job_name) (trimtab_job_idle) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.job_name }} holds resources and does not use them."

      - alert: TrimtabJobSilent
        expr: max by (namespace, job_name) (trimtab_job_silent) == 1
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: "A launcher or rank of {{ $labels.namespace }}/{{ $labels.job_name }} has stopped reporting."

      - alert: TrimtabJobNearMemoryRequest
        expr: |
          max by (namespace, job_name) (
            trimtab_job_memory_bytes / trimtab_job_requested_memory_bytes
          ) > 0.95
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.job_name }} uses {{ $value | humanizePercentage }} of the memory that it asked for."

      - alert: TrimtabJobSlow
        expr: max by (namespace, job_name, cause) (trimtab_job_slowdown) > 1.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.job_name }} is slowed by {{ $labels.cause }}. `trimtab diagnose` has the evidence."

  - name: trimtab-services
    rules:
      - alert: TrimtabServiceDown
        expr: up{job=~"trimtab|trimtab-attribution"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: TrimtabExporterDown
        expr: up{job="trimtab-nodes"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} on node {{ $labels.det_agent_id }} does not answer, so its containers are not attributed."

      - alert: TrimtabEventsSetAside
        # The counter is born at 1, which `increase` alone would miss.
        expr: |
          increase(trimtab_dead_letters_total[15m]) > 0
          or (trimtab_dead_letters_total unless trimtab_dead_letters_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not handle an event. `trimtab events --dead-letters` lists them."
