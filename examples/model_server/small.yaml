# How many requests a second can the small model serve with 99% of them within 100 ms?
apiVersion: morphling.kubedl.io/v1alpha1
kind: ProfilingExperiment
metadata:
  name: small-model
spec:
  objective: {type: maximize, objectiveMetricName: qps}
  algorithm: {algorithmName: BayesianOpt}
  maxNumTrials: 24
  parallelism: 1
  trimtab:
    limits: ["p99_ms<=100"]
    baseline: {THREADS: 1, BATCH_SIZE: 1, cpu: 1, memory: 512Mi}
  tunableParameters:
    - category: env
      parameters:
        - {name: THREADS, parameterType: discrete, feasibleSpace: {list: [1, 2, 4]}}
        - {name: BATCH_SIZE, parameterType: discrete, feasibleSpace: {list: [1, 4, 16, 64, 256]}}
    - category: resource
      parameters:
        - {name: cpu, parameterType: int, feasibleSpace: {min: 1, max: 2, step: 1}}
        - {name: memory, parameterType: discrete, feasibleSpace: {list: [128Mi, 512Mi]}}
  servicePodTemplate:
    template:
      spec:
        containers:
          - name: server
            image: trimtab
            command: [python, examples/model_server/server.py]
            env: [{name: MODEL, value: small}]
            ports: [{containerPort: 8500}]
            readinessProbe: {httpGet: {path: /healthz, port: 8500}}
  clientTemplate:
    spec:
      template:
        spec:
          containers:
            - name: load
              image: trimtab
              command: [trimtab, load, /predict, --limit=100ms, --duration=5s, --body=some text]
