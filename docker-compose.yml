# echo "REDIS_PASSWORD=$(openssl rand -hex 24)" >> .env
# docker compose --profile gpu up     (or --profile cpu; see docs/deployment.md)
name: worldengine

x-worldengine: &worldengine
  # No `image`: each service tags its own build, since builds that share a tag collide.
  build: { context: ., args: [TORCH_BUILD] }
  pull_policy: build
  env_file: [{ path: .env, required: false }]
  restart: unless-stopped
  init: true
  stop_grace_period: 30s
  depends_on:
    redis: { condition: service_healthy }
  volumes: [data:/data, weights:/weights, cache:/cache]

# These outrank .env. A name with no value is also taken from the shell.
x-environment: &environment
  WORLDENGINE_HOST: 0.0.0.0
  WORLDENGINE_PORT: "8000"
  WORLDENGINE_HEALTH_PORT: "8000"
  WORLDENGINE_REDIS: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD in .env, in letters and digits}@redis:6379

x-worker: &worker
  <<: *worldengine
  command: [worker]
  environment:
    <<: *environment
    WORLDENGINE_API_KEY: "" # workers have no use for the keys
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
    ports: ["127.0.0.1:${WORLDENGINE_PORT:-8000}:8000"]
    volumes: [data:/data]

  # It starts a worker for each of the node's GPUs.
  gpu:
    <<: *worker
    profiles: [gpu]
    shm_size: 2gb # GPUs that share a step exchange data through it
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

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
