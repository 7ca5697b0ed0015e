global:
  scrape_interval: 15s
  evaluation_interval: 15s

# The compose file mounts it here from ../helm/tdserve/monitoring/.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: tdserve
    # A new container may get another address, and must stay the same instance for the alerts.
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: instance }
    # A service whose profile is off has no address, and so is no target.
    dns_sd_configs:
      - { names: [tdserve, tdserve-gpu], type: A, port: 9340 }
