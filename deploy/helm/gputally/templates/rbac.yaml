{{- $name := include "gputally.name" . }}
{{- $global := include "gputally.globalName" . }}
{{- $enforcer := printf "%s-enforcement" $name }}
{{- $accounts := ternary (list $name $enforcer) (list $name) .Values.enforcement.enabled }}
{{- range $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ . }}
  labels: {{- include "gputally.labels" $ | nindent 4 }}
  annotations: {{ toJson $.Values.serviceAccount.annotations }}
{{- end }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}
  labels: {{- include "gputally.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, nodes, namespaces, services, resourcequotas, events], verbs: [list]}
  - {apiGroups: [apps], resources: [replicasets, deployments, statefulsets, daemonsets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceslices], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads, clusterqueues, localqueues], verbs: [list]}
  - {apiGroups: [monitoring.coreos.com], resources: [prometheuses, servicemonitors, podmonitors], verbs: [list]}
  # Other projects' kinds that own GPU pods, and OpenShift's machines, which name a node's group.
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [list]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs, jaxjobs, xgboostjobs], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices, llminferenceservices], verbs: [list]}
  - {apiGroups: [serving.knative.dev], resources: [revisions, configurations, services], verbs: [list]}
  - {apiGroups: [argoproj.io], resources: [workflows, cronworkflows, rollouts], verbs: [list]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list]}
  - {apiGroups: [machine.openshift.io], resources: [machines], verbs: [list]}
  {{- range .Values.rbac.owners }}
  - {apiGroups: [{{ .apiGroup | quote }}], resources: {{ toJson .resources }}, verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}
  labels: {{- include "gputally.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects:
  {{- range $accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace | quote }}}
  {{- end }}

{{- if .Values.enforcement.enabled }}
{{- $where := dict "gputally-enforcement" .Values.enforcement.namespaces "gputally-eviction" .Values.enforcement.evictNamespaces }}
{{- range .Files.Get "files/enforcement.yaml" | splitList "\n---\n" | rest }}
{{- $role := fromYaml . }}
{{- $roleName := printf "%s.%s" $global (trimPrefix "gputally-" $role.metadata.name) }}
{{- range $namespace := get $where $role.metadata.name | default list }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $roleName }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "gputally.labels" $ | nindent 4 }}
rules: {{- toYaml $role.rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $roleName }}
  namespace: {{ $namespace | quote }}
  labels: {{- include "gputally.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $roleName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $enforcer }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
