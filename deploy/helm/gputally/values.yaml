# No image is published: build the Containerfile, push it to your registry, and name it here.
image:
  repository: ""
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The URL of the Prometheus that scrapes the GPU exporters. Without it, use is unmeasured.
prometheus: ""

# This cluster's name in the store. Needed with PostgreSQL. Changing it starts a new history.
clusterName: ""

# Any of gputally's config: prices, rules, mail, and sign-in under `serve`. No secrets.
config: {}

# Secrets whose keys are variables, such as GPUTALLY_SERVE_OIDC_CLIENT_SECRET.
envFromSecrets: []

postgresql:
  # A Secret with a postgresql:// URL. Without one the store is SQLite, on the volume.
  existingSecret: ""
  key: uri

# Holds the SQLite store and the audit log. It outlives `helm uninstall`.
persistence:
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteOnce
  size: 20Gi

serve:
  enabled: true
  replicas: 1 # More need PostgreSQL.

# With SQLite the server collects. With PostgreSQL, this is a Deployment of its own.
collector:
  enabled: true
  replicas: 1 # More are standbys, and need PostgreSQL.

auth:
  # In place of the one that the chart makes; needed where Helm cannot look up the last one, as
  # under Argo CD. Its keys: session-secret, tokens.json, and metrics-token for the ServiceMonitor.
  existingSecret: ""
  # More tokens, as entries of the tokens file: {name: ann, user: ann, sha256: ...}.
  tokens: []
  # Accept tokens as the only sign-in of an exposed app. It must then have an https URL.
  tokensOnly: false

service:
  type: ClusterIP
  port: 80
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

rbac:
  create: true
  # Kinds that own your pods, beyond those in templates/rbac.yaml:
  # {apiGroup: sparkoperator.k8s.io, resources: [sparkapplications]}.
  owners: []

serviceAccount:
  annotations: {}

# `gputally alerts --send`
alerts:
  enabled: false
  schedule: "0 9 * * 1-5"

# `gputally alerts cancel-zero-gpu-jobs hung-job --enforce`, under an account of its own.
enforcement:
  enabled: false
  schedule: "*/10 * * * *"
  # They must exist. Name the same ones in the rule's stop_namespaces and evict_namespaces.
  namespaces: [] # Where it may suspend workloads or scale them to zero.
  evictNamespaces: [] # Those of them where it may also evict bare pods.

# All but the dashboards need the Prometheus Operator.
monitoring:
  labels: {} # kube-prometheus-stack selects on `release: <its release name>`.
  serviceMonitor: false
  rules: false
  dashboards: false
  dcgmExporter:
    enabled: false # Leave it off if the exporter already has a monitor.
    namespace: gpu-operator
    app: nvidia-dcgm-exporter # The label `app` of its Service.
    port: gpu-metrics

resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {cpu: "2", memory: 2Gi}

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532

# These go on every pod of the chart, the CronJobs' too.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {} # With SQLite, a CronJob's pod is also kept on the server's node.
priorityClassName: ""

extraVolumes: [] # Such as a CA file or mail templates.
extraVolumeMounts: []
