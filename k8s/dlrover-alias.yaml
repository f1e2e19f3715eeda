# DLRover's masters dial dlrover-brain.dlrover unless told otherwise. That namespace is DLRover's,
# so this is applied apart, in place of its own Brain's Service.
apiVersion: v1
kind: Service
metadata:
  name: dlrover-brain
  namespace: dlrover
spec:
  type: ExternalName
  externalName: dlrover-brain.trimtab-system.svc.cluster.local
