# One host for all four services, for TRIMTAB_HOST: a port leads to the pods that have its name.
apiVersion: v1
kind: Service
metadata:
  name: trimtab
spec:
  selector:
    app.kubernetes.io/part-of: trimtab
    app.kubernetes.io/component: service
  ports:
    - {name: collector, port: 8900, targetPort: collector}
    - {name: switch, port: 8899, targetPort: switch}
    - {name: brain, port: 50001, targetPort: brain}
    - {name: optimizer, port: 9996, targetPort: optimizer}
---
# The rest are the names that upstream's clients dial.
apiVersion: v1
kind: Service
metadata:
  name: morphling-db-manager
spec:
  selector: {app.kubernetes.io/name: optimizer-service}
  ports:
    - {port: 6799, targetPort: results}
---
apiVersion: v1
kind: Service
metadata:
  name: morphling-algorithm-server
spec:
  selector: {app.kubernetes.io/name: optimizer-service}
  ports:
    - {port: 9996, targetPort: optimizer}
---
apiVersion: v1
kind: Service
metadata:
  name: cpe-parser
spec:
  selector: {app.kubernetes.io/name: optimizer-service}
  ports:
    - {port: 80, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: dlrover-brain
spec:
  selector: {app.kubernetes.io/name: brain-service}
  ports:
    - {port: 50001, targetPort: brain}
---
apiVersion: v1
kind: Service
metadata:
  name: clusterd-grpc-svc
spec:
  selector: {app.kubernetes.io/name: switch-service}
  ports:
    - {port: 8899, targetPort: switch}
