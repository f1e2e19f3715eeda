apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: benchmarkoperators.cpe.cogadvisor.io
spec:
  group: cpe.cogadvisor.io
  scope: Namespaced
  names:
    kind: BenchmarkOperator
    plural: benchmarkoperators
    singular: benchmarkoperator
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
        - name: Job-Kind
          type: string
          jsonPath: .spec.kind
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
          description: The kind of a benchmark's jobs, and how to install what runs them.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [apiVersion, kind, deploySpec]
              properties:
                apiVersion:
                  type: string
                  description: The API version of the jobs.
                kind:
                  type: string
                  description: The kind of the jobs.
                adaptor:
                  type: string
                  description: How to tell that a job is done. default, ripsaw, mpi or kubeflow.
                crd:
                  type: object
                  description: The host and paths of CRDs to create.
                  x-kubernetes-preserve-unknown-fields: true
                deploySpec:
                  type: object
                  description: The operator's namespace, and its yaml files or its helm chart.
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
