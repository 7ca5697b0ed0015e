apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    # Prometheus's scrape_interval. Grafana derives the windows of rates from it.
    jsonData: { timeInterval: 15s }
