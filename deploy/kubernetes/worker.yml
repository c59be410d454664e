apiVersion: apps/v1
kind: Deployment
metadata: { name: worker }
spec:
  # One worker at a time gives up its GPU to its successor, so that a rollout needs no spare.
  # With a spare GPU, `maxSurge: 1, maxUnavailable: 0` keeps the old one until the new one is ready.
  strategy: { rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } }
  progressDeadlineSeconds: 3900
  selector: { matchLabels: { app: worker } }
  template:
    metadata: { labels: { app: worker } }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      containers:
        - name: worker
          image: worldengine-server
          args: [worker]
          env:
            - name: REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: worldengine, key: redis-password } }
            - { name: WORLDENGINE_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
            - { name: WORLDENGINE_HEALTH_HOST, value: 0.0.0.0 }
          ports: [{ name: health, containerPort: 8000 }]
          # An hour, for the first download and compilation.
          startupProbe: { httpGet: { path: /readyz, port: health }, periodSeconds: 5, failureThreshold: 720 }
          readinessProbe: { httpGet: { path: /readyz, port: health }, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /healthz, port: health }, timeoutSeconds: 10, failureThreshold: 12 }
          resources:
            requests: { cpu: "6", memory: 32Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: models, mountPath: /weights, subPath: weights }
            - { name: models, mountPath: /cache, subPath: cache }
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: data } }
        - { name: models, persistentVolumeClaim: { claimName: models } }
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: worker }
spec:
  scaleTargetRef: { name: worker }
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: { scaleDown: { stabilizationWindowSeconds: 600 } }
  triggers:
    # Waiting sessions add workers. Held ones count too, or an emptied queue would remove them again.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(max by (model) (worldengine_queue_depth + worldengine_active_sessions))
        threshold: "2"
