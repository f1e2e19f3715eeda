apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: benchmarks.cpe.cogadvisor.io
spec:
  group: cpe.cogadvisor.io
  scope: Namespaced
  names:
    kind: Benchmark
    plural: benchmarks
    singular: benchmark
    categories: [trimtab]
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - name: State
          type: string
          jsonPath: .status.conditions[-1:].type
        - name: Jobs
          type: string
          jsonPath: .status.jobCompleted
        - name: Age
          type: date
          jsonPath: .metadata.creationTimestamp
        - name: Reason
          type: string
          jsonPath: .status.conditions[-1:].reason
          priority: 1
        - name: Message
          type: string
          jsonPath: .status.conditions[-1:].message
          priority: 1
      schema:
        openAPIV3Schema:
          type: object
          description: A job that is run for every combination of some values.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [benchmarkOperator, benchmarkSpec]
              properties:
                benchmarkOperator:
                  type: object
                  description: The name and namespace of a BenchmarkOperator; none for plain Jobs.
                  x-kubernetes-preserve-unknown-fields: true
                benchmarkSpec:
                  type: string
                  description: Each job's spec, as YAML and a Go template.
                iterationSpec:
                  type: object
                  description: iterations, configurations, nodeSelection, sequential and minimize.
                  x-kubernetes-preserve-unknown-fields: true
                repetition:
                  type: integer
                  description: Runs of each combination. Default 1.
                interval:
                  type: integer
                  description: Seconds from one job's end to the next queued job.
                parserKey:
                  type: string
                  description: The parser of each job's log. Without one, no result is recorded.
                trackBuildConfigs:
                  type: array
                  description: The build configurations whose Builds are measured.
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                trimtab:
                  type: object
                  description: Trimtab's additions, such as jobTimeout and parallel.
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
