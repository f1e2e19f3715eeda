apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: llmserviceversions.morphling.kubedl.io
spec:
  group: morphling.kubedl.io
  scope: Namespaced
  names:
    kind: LLMServiceVersion
    plural: llmserviceversions
    singular: llmserviceversion
    categories: [trimtab]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - name: State
          type: string
          jsonPath: .status.conditions[-1:].type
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
          description: A version of a model, and the experiment that profiles it.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [version, modelName, creationTime, associatedExperimentSpec]
              properties:
                version:
                  type: string
                  description: The model's version.
                modelName:
                  type: string
                  description: The model's name.
                creationTime:
                  type: string
                  description: When the version was made.
                associatedExperimentSpec:
                  type: object
                  description: The spec of a ProfilingExperiment, which is run.
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
