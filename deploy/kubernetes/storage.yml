# Video and snapshots, which every API replica and worker reads.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: data }
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 500Gi } }
---
# Weights and compiled kernels, so that only the first worker downloads and compiles.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: models }
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 60Gi } }
