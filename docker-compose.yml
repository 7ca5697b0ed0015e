# docs/docker.md explains these.
name: tdserve

x-server: &server
  environment:
    # Only this machine and the other services can reach the port.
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
    ports: ["127.0.0.1:7340:7340"]
    volumes: ["data:/var/lib/tdserve"]

  tdserve-gpu:
    <<: *server
    profiles: [gpu]
    image: tdserve:cuda
    build: { dockerfile: deploy/Dockerfile, target: cuda }
    ports: ["127.0.0.1:7350:7340"]
    volumes: ["gpu-data:/var/lib/tdserve"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  grpo:
    profiles: [example]
    build: { dockerfile: deploy/Dockerfile, target: examples }
    command: [grpo.py, "tdserve:7340"]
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
