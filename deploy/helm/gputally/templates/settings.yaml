{{- $name := include "gputally.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "gputally.labels" . | nindent 4 }}
data:
  config.yaml: | {{- include "gputally.config" . | nindent 4 }}
{{- if and .Values.serve.enabled (not .Values.auth.existingSecret) }}
{{- /* An upgrade keeps what the install made. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $secrets := dict }}
{{- range list "admin-token" "metrics-token" "session-secret" }}
  {{- $_ := set $secrets . (get $kept . | b64dec | default (printf "gt_%s" (randAlphaNum 43))) }}
{{- end }}
{{- $tokens := .Values.auth.tokens }}
{{- range list "admin" "metrics" }}
  {{- $tokens = append $tokens (dict "name" . "admin" true "sha256" (get $secrets (printf "%s-token" .) | sha256sum)) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "gputally.labels" . | nindent 4 }}
data:
  tokens.json: {{ toJson $tokens | b64enc }}
  {{- range $key, $secret := $secrets }}
  {{ $key }}: {{ b64enc $secret }}
  {{- end }}
{{- end }}
{{- if and (include "gputally.keeps" .) (not .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "gputally.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.persistence.accessMode }}]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size | quote }}}
{{- end }}
