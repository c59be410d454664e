# echo "REDIS_PASSWORD=$(openssl rand -hex 24)" >> .env
# docker compose --profile gpu up     (or --profile cpu; see docs/deployment.md)
name: worldengine

x-worldengine: &worldengine
  build: .
  image: worldengine-server
  pull_policy: build
  restart: unless-stopped
  init: true
  stop_grace_period: 30s
  depends_on:
    redis: { condition: service_healthy }
  volumes: [data:/data, weights:/weights, cache:/cache]

x-environment: &environment
  WORLDENGINE_REDIS: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env, in letters and digits}@redis:6379

x-worker: &worker
  <<: *worldengine
  command: [worker]
  environment:
    <<: *environment
    WORLDENGINE_MODEL:
    WORLDENGINE_TURBO:
    HF_TOKEN:
    HF_HUB_OFFLINE:

services:
  api:
    <<: *worldengine
    command: [serve]
    environment:
      <<: *environment
      WORLDENGINE_API_KEY:
      FORWARDED_ALLOW_IPS: "*" # only this node and the proxy can reach the port
    ports: ["127.0.0.1:8000:8000"]
    volumes: [data:/data]

  # One worker for each GPU: copy this service, and change its name and device.
  gpu-0:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  cpu:
    <<: *worker
    profiles: [cpu]

  redis:
    image: redis:7.4-alpine
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD}
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 5m
    volumes: [redis:/data]

  proxy:
    image: caddy:2-alpine
    profiles: [tls]
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN:-localhost}
    ports: ["80:80", "443:443"]
    volumes: [./deploy/Caddyfile:/etc/caddy/Caddyfile:ro, certificates:/data]

volumes: { data: {}, weights: {}, cache: {}, redis: {}, certificates: {} }
