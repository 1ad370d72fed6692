# The rights that `gputally alerts --enforce` needs beyond reading. See docs/reference/enforcement.md.
#
# Nothing here is bound, so applying it allows nothing yet. Bind a role in each namespace that opts
# in, for the account that also has gputally's reading role:
#
#   kubectl -n ml create rolebinding gputally-enforcement \
#     --clusterrole=gputally-enforcement --serviceaccount=gputally:gputally
---
# For each namespace in stop_namespaces. All that it does can be undone.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gputally-enforcement
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments/scale, replicasets/scale, statefulsets/scale]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, patch]
  # Kubernetes cannot narrow `patch` to one field. Remove the kinds that you do not run.
  - apiGroups: [kubeflow.org]
    resources: [notebooks, pytorchjobs, tfjobs, mpijobs]
    verbs: [get, patch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [get, patch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, patch]
  - apiGroups: [ray.io]
    resources: [rayjobs, rayclusters]
    verbs: [get, patch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, get, patch]
---
# Also, for each namespace in evict_namespaces. An evicted bare pod is gone for good.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gputally-eviction
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
# For notices.kubernetes-events where nothing is enforced. The Events then go on pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gputally-events
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
