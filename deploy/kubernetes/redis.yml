apiVersion: apps/v1
kind: StatefulSet
metadata: { name: redis }
spec:
  serviceName: redis
  selector: { matchLabels: { app: redis } }
  template:
    metadata: { labels: { app: redis } }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 999, fsGroup: 999 }
      containers:
        - name: redis
          image: redis:7.4-alpine
          args:
            [redis-server, --requirepass, $(REDISCLI_AUTH), --appendonly, "yes", --maxmemory-policy, noeviction]
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: worldengine, key: redis-password } }
          readinessProbe:
            exec: { command: [sh, -c, "redis-cli ping | grep -q PONG"] }
            periodSeconds: 2
          resources: { requests: { cpu: "1", memory: 8Gi } }
          volumeMounts: [{ name: redis, mountPath: /data }]
  volumeClaimTemplates:
    - metadata: { name: redis }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 32Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: redis }
  ports: [{ port: 6379 }]
