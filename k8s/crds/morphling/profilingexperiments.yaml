apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: profilingexperiments.morphling.kubedl.io
spec:
  group: morphling.kubedl.io
  scope: Namespaced
  names:
    kind: ProfilingExperiment
    plural: profilingexperiments
    singular: profilingexperiment
    shortNames: [pe]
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
        - name: Optimal-Objective-Value
          type: string
          jsonPath: .status.currentOptimalTrial.objectiveMetricsObserved[0].value
        - name: Optimal-Parameters
          type: string
          jsonPath: .status.optimalParameters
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
          description: A search for the configuration in which a service does best.
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [tunableParameters, objective, servicePodTemplate, clientTemplate]
              properties:
                tunableParameters:
                  type: array
                  description: The parameters by category, which is resource, env or args.
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                algorithm:
                  type: object
                  description: The algorithmName (grid, random, BayesianOpt) and its settings.
                  x-kubernetes-preserve-unknown-fields: true
                maxNumTrials:
                  type: integer
                  description: The budget, failed trials included. Raise it to go on.
                parallelism:
                  type: integer
                  description: The most trials at once. Default 1.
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
