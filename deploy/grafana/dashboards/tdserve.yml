apiVersion: 1
providers:
  - name: tdserve
    type: file
    # The compose file mounts the dashboard here from ../../helm/tdserve/monitoring/.
    options: { path: /etc/grafana/dashboards }
