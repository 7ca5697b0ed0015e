{{- /* An upgrade with --reuse-values from an older chart has no such section. */}}
{{- $budget := .Values.disruptionBudget | default dict }}
{{- if $budget.enabled }}
{{- $most := toString $budget.maxUnavailable }}
{{- if not (regexMatch "^[0-9]+%?$" $most) }}
{{- fail (printf "disruptionBudget.maxUnavailable must be a number of servers or a percentage, got %q" $most) }}
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tdserve.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tdserve.selector" . | nindent 6 }}
  maxUnavailable: {{ $most }}
  {{- /* A server that cannot start serves nobody, and should not hold up a drain. But 0 means none. */}}
  unhealthyPodEvictionPolicy: {{ trimSuffix "%" $most | atoi | eq 0 | ternary "IfHealthyBudget" "AlwaysAllow" }}
{{- end }}
