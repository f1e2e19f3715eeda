# Joins what cAdvisor and DCGM measure to who is using it: container, task, experiment, label.
# `group by` and `max by` make two collector replicas, or two addresses of a node, count once.
groups:
  - name: trimtab-attribution
    rules:
      - record: container:task:info
        expr: |
          group by (container_id, allocation_id) (det_container_id_allocation_id)
          * on (allocation_id) group_left (task_id, task_actor, job_id)
          group by (allocation_id, task_id, task_actor, job_id) (det_allocation_id_task_id_task_actor)

      # A GPU that several containers hold is divided among them, so its sum is never above 1.
      - record: gpu:container:share
        expr: |
          group by (gpu_uuid, container_id) (det_gpu_uuid_container_id)
          / on (gpu_uuid) group_left ()
          count by (gpu_uuid) (group by (gpu_uuid, container_id) (det_gpu_uuid_container_id))

      # By container.
      - record: container:cpu_cores:sum
        expr: |
          sum by (container_id) (
            max by (container_runtime_id) (
              sum by (container_runtime_id, instance) (rate(container_cpu_usage_seconds_total[1m]))
            )
            * on (container_runtime_id) group_right ()
            group by (container_runtime_id, container_id) (det_container_id_runtime_container_id)
          )
      - record: container:memory_bytes:sum
        expr: |
          sum by (container_id) (
            max by (container_runtime_id) (container_memory_usage_bytes)
            * on (container_runtime_id) group_right ()
            group by (container_runtime_id, container_id) (det_container_id_runtime_container_id)
          )
      - record: container:gpus:sum
        expr: sum by (container_id) (gpu:container:share and on (gpu_uuid) DCGM_FI_DEV_GPU_UTIL)
      - record: container:gpus_busy:sum
        expr: |
          sum by (container_id) (
            max by (gpu_uuid) (DCGM_FI_DEV_GPU_UTIL) / 100
            * on (gpu_uuid) group_right () gpu:container:share
          )
      - record: container:gpu_memory_bytes:sum
        expr: |
          sum by (container_id) (
            max by (gpu_uuid) (DCGM_FI_DEV_FB_USED) * 2^20
            * on (gpu_uuid) group_right () gpu:container:share
          )

      # By task.
      - record: task:cpu_cores:sum
        expr: |
          sum by (task_id, task_actor, job_id) (
            container:cpu_cores:sum * on (container_id) group_right () container:task:info
          )
      - record: task:memory_bytes:sum
        expr: |
          sum by (task_id, task_actor, job_id) (
            container:memory_bytes:sum * on (container_id) group_right () container:task:info
          )
      - record: task:gpus:sum
        expr: |
          sum by (task_id, task_actor, job_id) (
            container:gpus:sum * on (container_id) group_right () container:task:info
          )
      - record: task:gpus_busy:sum
        expr: |
          sum by (task_id, task_actor, job_id) (
            container:gpus_busy:sum * on (container_id) group_right () container:task:info
          )
      - record: task:gpu_memory_bytes:sum
        expr: |
          sum by (task_id, task_actor, job_id) (
            container:gpu_memory_bytes:sum * on (container_id) group_right () container:task:info
          )
      - record: task:gpu_busy_percent:avg
        expr: 100 * task:gpus_busy:sum / task:gpus:sum
      - record: task:gpu_memory_traffic_percent:avg
        expr: |
          sum by (task_id, task_actor, job_id) (
            sum by (container_id) (
              max by (gpu_uuid) (DCGM_FI_DEV_MEM_COPY_UTIL)
              * on (gpu_uuid) group_right () gpu:container:share
            )
            * on (container_id) group_right () container:task:info
          )
          / task:gpus:sum

      # By experiment.
      - record: experiment:cpu_cores:sum
        expr: |
          sum by (experiment_id) (
            task:cpu_cores:sum * on (job_id) group_left (experiment_id)
            group by (job_id, experiment_id) (det_job_id_experiment_id)
          )
      - record: experiment:memory_bytes:sum
        expr: |
          sum by (experiment_id) (
            task:memory_bytes:sum * on (job_id) group_left (experiment_id)
            group by (job_id, experiment_id) (det_job_id_experiment_id)
          )
      - record: experiment:gpus:sum
        expr: |
          sum by (experiment_id) (
            task:gpus:sum * on (job_id) group_left (experiment_id)
            group by (job_id, experiment_id) (det_job_id_experiment_id)
          )
      - record: experiment:gpus_busy:sum
        expr: |
          sum by (experiment_id) (
            task:gpus_busy:sum * on (job_id) group_left (experiment_id)
            group by (job_id, experiment_id) (det_job_id_experiment_id)
          )
      - record: experiment:gpu_memory_bytes:sum
        expr: |
          sum by (experiment_id) (
            task:gpu_memory_bytes:sum * on (job_id) group_left (experiment_id)
            group by (job_id, experiment_id) (det_job_id_experiment_id)
          )
      - record: experiment:gpu_busy_percent:avg
        expr: 100 * experiment:gpus_busy:sum / experiment:gpus:sum

      # By label. An experiment counts in full under each of its labels.
      - record: label:cpu_cores:sum
        expr: |
          sum by (label) (
            experiment:cpu_cores:sum * on (experiment_id) group_right ()
            group by (experiment_id, label) (det_experiment_id_label)
          )
      - record: label:memory_bytes:sum
        expr: |
          sum by (label) (
            experiment:memory_bytes:sum * on (experiment_id) group_right ()
            group by (experiment_id, label) (det_experiment_id_label)
          )
      - record: label:gpus:sum
        expr: |
          sum by (label) (
            experiment:gpus:sum * on (experiment_id) group_right ()
            group by (experiment_id, label) (det_experiment_id_label)
          )
      - record: label:gpus_busy:sum
        expr: |
          sum by (label) (
            experiment:gpus_busy:sum * on (experiment_id) group_right ()
            group by (experiment_id, label) (det_experiment_id_label)
          )
      - record: label:gpu_memory_bytes:sum
        expr: |
          sum by (label) (
            experiment:gpu_memory_bytes:sum * on (experiment_id) group_right ()
            group by (experiment_id, label) (det_experiment_id_label)
          )
      - record: label:gpu_busy_percent:avg
        expr: 100 * label:gpus_busy:sum / label:gpus:sum
