"""Job Defense Shield's names, so that its config is valid as it is."""

ALERTS = (
    "cancel-zero-gpu-jobs",
    "zero-util-gpu-hours",
    "low-gpu-efficiency",
    "too-much-cpu-mem-per-gpu",
    "too-many-cores-per-gpu",
    "gpu-model-too-powerful",
    "multinode-gpu-fragmentation",
    "excessive-time-gpu",
    "zero-cpu-utilization",
    "excess-cpu-memory",
    "low-cpu-efficiency",
    "serial-allocating-multiple",
    "multinode-cpu-fragmentation",
    "excessive-time-cpu",
)
REPORTS = (
    "usage-overview",
    "usage-by-slurm-account",
    "longest-queued",
    "jobs-overview",
    "most-cores",
    "most-gpus",
)
UNUSED_KEYS = (
    "jobstats-module-path",
    "jobstats-config-path",
    "report-emails",
    "use-external-db",
    "ldap-server",
    "ldap-dn",
    "ldap-base-dn",
    "ldap-password",
    "ldap-uid",
    "ldap-displayname",
    "ldap-mail",
    "ldap-uri",
    "ldap-starttls",
)
