"""Limits on input that several modules share. docs/reference/limits.md lists them all."""

MAX_FILE_BYTES = 4 * 2**30  # Saved input, unpacked.
MAX_SIDE_FILE_BYTES = 16 * 2**20  # The config, and the files that it names.
MAX_GPUS_ON_NODE = 4096
MAX_GPUS_IN_JOB = 1_000_000
MOST_RUNS_LISTED = 1001  # Of one workload, in `job` and `why`. As Slurm's default MaxArraySize.
BRIEF_RUNS = 20  # Beyond this, a terminal gets a summary of them.
