# The same kinds, in the API group that Morphling had until September 2021.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../morphling
patches:
  - target: {name: profilingexperiments.morphling.kubedl.io}
    # With `pe` in both groups, kubectl would warn at every use.
    patch: |
      - {op: replace, path: /metadata/name, value: profilingexperiments.tuning.kubedl.io}
      - {op: replace, path: /spec/group, value: tuning.kubedl.io}
      - {op: remove, path: /spec/names/shortNames}
  - target: {name: trials.morphling.kubedl.io}
    patch: |
      - {op: replace, path: /metadata/name, value: trials.tuning.kubedl.io}
      - {op: replace, path: /spec/group, value: tuning.kubedl.io}
