# docs/docker.md explains these.
name: tdserve

x-server: &server
  environment: &flags
    # Only this machine and the other services can reach the ports.
    TDSERVE_INSECURE: "true"
    TDSERVE_METRICS_LISTEN: 0.0.0.0:9340
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 10m # For the last checkpoint.

services:
  tdserve:
    <<: *server
    image: tdserve:cpu
    build: { dockerfile: deploy/Dockerfile, target: cpu }
    environment:
      <<: *flags
      # The server tells clients this port, so it is published under the same number.
      TDSERVE_BULK_LISTEN: 0.0.0.0:7342
      TDSERVE_SHARED_LISTEN: unix:/run/tdserve/lanes
    ports: ["127.0.0.1:7340:7340", "127.0.0.1:7342:7342"]
    volumes: ["data:/var/lib/tdserve", "lanes:/run/tdserve"]

  tdserve-gpu:
    <<: *server
    profiles: [gpu]
    image: tdserve:cuda
    build: { dockerfile: deploy/Dockerfile, target: cuda }
    environment:
      <<: *flags
      TDSERVE_BULK_LISTEN: 0.0.0.0:7352
      TDSERVE_SHARED_LISTEN: unix:/run/tdserve/gpu-lanes
    ports: ["127.0.0.1:7350:7340", "127.0.0.1:7352:7352"]
    volumes: ["gpu-data:/var/lib/tdserve", "lanes:/run/tdserve"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  grpo:
    profiles: [example]
    build: { dockerfile: deploy/Dockerfile, target: examples }
    command: [grpo.py, "tdserve:7340"]
    volumes: ["lanes:/run/tdserve"]
    depends_on:
      tdserve: { condition: service_healthy }

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro"]

volumes:
  data:
  gpu-data:
  lanes:
