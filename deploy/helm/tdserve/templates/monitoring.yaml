{{- define "tdserve.monitoringMetadata" -}}
{{- $metadata := include "tdserve.metadata" . | fromYaml -}}
{{- $_ := merge $metadata.labels .Values.monitoring.labels -}}
{{- toYaml $metadata -}}
{{- end }}

{{- /* An upgrade with --reuse-values from an older chart has no such section. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tdserve.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tdserve.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - { targetLabel: job, replacement: tdserve }
        # A new pod has another address, and must stay the same instance for the alerts.
        - sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tdserve.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
{{- $metadata := include "tdserve.metadata" . | fromYaml }}
{{- $_ := set $metadata "name" (printf "%s-dashboard" $metadata.name) }}
{{- $_ := merge $metadata.labels $monitoring.dashboardLabels }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- toYaml $metadata | nindent 2 }}
data:
  tdserve.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
