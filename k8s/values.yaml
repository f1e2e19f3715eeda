# The namespace is the release's: `helm install --namespace`.

image:
  repository: trimtab
  tag: dev
  pullPolicy: ""
  # The names of Secrets in the release's namespace.
  pullSecrets: []

# The next five are for all five processes.
replicas: 2
# Variables, such as `TRIMTAB_LOG_FORMAT: json`. A value may also be `{secretKeyRef: {name, key}}`.
settings: {}
nodeSelector: {}
tolerations: []
podAnnotations: {}

# Each of these takes `replicas`, `settings` and `resources`, which go over the shipped ones.
# The Job trimtab-setup takes the last two.
processes:
  metrics-collector: {}
  switch-service: {}
  brain-service: {}
  optimizer-service: {}
  trimtab-console: {}
  trimtab-setup: {}

# With `existingSecret`, that server is not installed. The Secret has its URL, login included, under
# the key mongo-url or nats-url. `storage` and `storageClass` cannot be changed after the install.
mongodb:
  existingSecret: ""
  image: ""
  storage: ""
  storageClass: ""
  resources: {}
nats:
  existingSecret: ""
  image: ""
  storage: ""
  storageClass: ""
  resources: {}

tls:
  # A Secret with ca.crt, tls.crt and tls.key turns TLS on.
  secret: ""
  # Every caller then needs a certificate of that authority.
  mutual: false

# The admission webhook, for the annotation trimtab/inject.
injection:
  enabled: true

networkPolicies: true
# The kinds of Morphling's former API group, tuning.kubedl.io.
formerMorphlingGroup: true
