apiVersion: apps/v1
kind: Deployment
metadata: { name: api }
spec:
  replicas: 2
  selector: { matchLabels: { app: api } }
  template:
    metadata:
      labels: { app: api }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: api
          image: worldengine-server
          args: [serve]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: worldengine, key: redis-password } }
            - { name: WORLDENGINE_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
            - name: WORLDENGINE_API_KEY
              valueFrom: { secretKeyRef: { name: worldengine, key: api-keys, optional: true } }
            - { name: FORWARDED_ALLOW_IPS, value: "*" }
          ports: [{ name: http, containerPort: 8000 }]
          # Not /readyz: while models load, the page shows progress and exports still work.
          readinessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, initialDelaySeconds: 20, timeoutSeconds: 5 }
          resources: { requests: { cpu: "1", memory: 2Gi } }
          volumeMounts: [{ name: data, mountPath: /data }]
      volumes: [{ name: data, persistentVolumeClaim: { claimName: data } }]
---
apiVersion: v1
kind: Service
metadata: { name: api }
spec:
  selector: { app: api }
  ports: [{ name: http, port: 80, targetPort: http }]
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: { name: api }
spec:
  parentRefs: [{ name: gateway, sectionName: https }]
  hostnames: [worldengine.example.com]
  rules:
    # A rule with no backend is answered with an error, which keeps the metrics private.
    - matches: [{ path: { type: PathPrefix, value: /metrics } }]
    - backendRefs: [{ name: api, port: 80 }]
      timeouts: { request: 0s }
