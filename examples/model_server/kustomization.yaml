# small.yaml for a cluster that has Trimtab's image: `kubectl apply -k examples/model_server`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [small.yaml]
configMapGenerator:
  - {name: model-server, files: [server.py], options: {disableNameSuffixHash: true}}
images:
  - {name: trimtab, newTag: dev}
patches:
  - target: {kind: ProfilingExperiment}
    patch: |
      - op: add
        path: /spec/servicePodTemplate/template/spec/volumes
        value: [{name: code, configMap: {name: model-server}}]
      - op: add
        path: /spec/servicePodTemplate/template/spec/containers/0/volumeMounts
        value: [{name: code, mountPath: /var/lib/trimtab/examples/model_server}]
      - op: add
        path: /spec/servicePodTemplate/template/spec/containers/0/env/-
        value: {name: LISTEN_HOST, value: 0.0.0.0}
