# Merge this into your prometheus.yml, and put rules.yaml beside it.
global:
  scrape_interval: 30s # dcgm-exporter samples no more often.
  evaluation_interval: 30s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: dcgm-exporter
    static_configs:
      - targets: ["gpu01:9400", "gpu02:9400"]
        labels: {cluster: mycluster} # Slurm's ClusterName.

  - job_name: gputally
    scrape_interval: 1m
    scrape_timeout: 50s
    honor_labels: true # Its `cluster` and `node` are those of the GPUs.
    authorization:
      credentials_file: gputally.token # An administrator's token, from the server's tokens file.
    static_configs:
      - targets: ["localhost:8765"]
