apiVersion: v2
name: gputally
description: Which GPUs are free, who holds the rest and what each workload really uses.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
