global:
  scrape_interval: 10s
scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: /etc/ray/auth_token  # Ray's metrics endpoints ask for the cluster's token too.
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
        refresh_interval: 15s  # The file is a link, so changes behind it are found only by polling.
