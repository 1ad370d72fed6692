# Jobs that did so little that a slice of the card would have done.
gpu-model-too-powerful:
  gpu_util_threshold: 20   # percent
  gpu_mem_usage_max: 10    # GiB, the peak on any one GPU
  gpu_hours_threshold: 24  # for each owner
  min_run_time: 1h
  serving_min_run_time: 24h

# GPUs that were held from start to end and never used.
zero-util-gpu-hours:
  gpu_hours_threshold_user: 24  # mail the owner
  gpu_hours_threshold_admin: 4  # list the owner
  min_run_time: 30m
  serving_min_run_time: 24h

# Of the owners with the most GPU-hours, those whose GPUs were least busy.
low-gpu-efficiency:
  eff_thres_pct: 25
  absolute_thres_hours: 100
  min_run_time: 30m
  serving_min_run_time: 24h

# Notebooks and shells that were left open.
idle-interactive-job:
  idle_minutes: 2h

# A stuck program or a forgotten model. Most idle servers resume, so they get longer.
gpu-memory-without-compute:
  idle_minutes: 2h
  serving_idle_minutes: 24h

# One GPU of a job does half of what the others do, or less.
lagging-gpu:
  gpu_hours_threshold: 24
  min_run_time: 1h
  serving_min_run_time: 24h

# CPUs flat out, GPUs waiting.
gpu-starved-by-cpu:
  num_cores_per_gpu: 8
  gpu_hours_threshold: 24
  min_run_time: 1h
  serving_min_run_time: 24h

# A process on a GPU that the scheduler gave to nobody. It needs telemetry.
gpu-in-use-not-allocated:
  grace_minutes: 5m

# Faults that `gputally health` calls critical. It needs telemetry.
critical-gpu-health:
  tell_owners: true

# GPUs that read busy, while their power has fallen and stays flat. It needs telemetry.
hung-job:
  hung_minutes: 30m

# A model server that nobody calls. It needs the server's own metrics.
unused-model-server:
  idle_days: 2
