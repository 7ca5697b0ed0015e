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
      TDSERVE_DIRECT_LISTEN: 0.0.0.0:7342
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
      TDSERVE_DIRECT_LISTEN: 0.0.0.0:7352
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
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/tdserve/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tdserve.json
      # No reports, update checks or downloads.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/helm/tdserve/monitoring/dashboard.json:/etc/grafana/dashboards/tdserve.json:ro
    depends_on: [prometheus]

volumes:
  data:
  gpu-data:
  lanes:
