global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tdserve
    # A service whose profile is off has no address, and so is no target.
    dns_sd_configs:
      - { names: [tdserve, tdserve-gpu], type: A, port: 9340 }
