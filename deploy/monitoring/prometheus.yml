global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: pagoda
    # Only an admin key gets the series by tenant.
    authorization: {credentials_file: /run/secrets/admin-key}
    static_configs:
      - targets: ["pagoda:8000"]
