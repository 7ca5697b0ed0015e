{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "tdserve.name" -}}
{{- $name := contains "tdserve" .Release.Name | ternary .Release.Name (printf "%s-tdserve" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "tdserve.selector" -}}
app.kubernetes.io/name: tdserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tdserve.metadata" -}}
name: {{ include "tdserve.name" . }}
labels:
  {{- include "tdserve.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "tdserve.addresses" -}}
{{- $name := include "tdserve.name" . -}}
{{- range $i := until (int .Values.servers) -}}
{{- if $i }},{{ end }}{{ $name }}-{{ $i }}.{{ $name }}.{{ $.Release.Namespace }}.svc:7340
{{- end -}}
{{- end }}
