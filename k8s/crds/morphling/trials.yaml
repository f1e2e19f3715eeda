apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trials.morphling.kubedl.io
spec:
  group: morphling.kubedl.io
  scope: Namespaced
  names:
    kind: Trial
    plural: trials
    singular: trial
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
        - name: Objective-Name
          type: string
          jsonPath: .spec.objective.objectiveMetricName
        - name: Objective-Value
          type: string
          jsonPath: .status.trialResult.objectiveMetricsObserved[0].value
        - name: Parameters
          type: string
          jsonPath: .status.parameters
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
          description: One configuration of a service, and its measurement.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [objective, servicePodTemplate, clientTemplate]
              properties:
                samplingResult:
                  type: array
                  description: The name, value and category of each parameter.
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                objective:
                  type: object
                  description: The objectiveMetricName, and its type, minimize or maximize.
                  x-kubernetes-preserve-unknown-fields: true
                servicePodTemplate:
                  type: object
                  description: The PodTemplate of the service under test.
                  x-kubernetes-preserve-unknown-fields: true
                clientTemplate:
                  type: object
                  description: The Job template of the client that measures the service.
                  x-kubernetes-preserve-unknown-fields: true
                requestTemplate:
                  type: string
                  description: Given to the client as the variable RequestTemplate.
                serviceProgressDeadline:
                  type: integer
                  description: Seconds in which the service must be ready. Default 600.
                trimtab:
                  type: object
                  description: Trimtab's additions, such as limits, repeats and trialTimeout.
                  x-kubernetes-preserve-unknown-fields: true
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
