# For clients' envFrom, so that all of them spell the list alike.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tdserve.metadata" . | nindent 2 }}
data:
  TDSERVE_ADDRESS: {{ include "tdserve.addresses" . | quote }}
