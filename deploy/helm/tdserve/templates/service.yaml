# Headless: clients choose the server of each name themselves.
apiVersion: v1
kind: Service
metadata:
  {{- include "tdserve.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A restarting server keeps its DNS name, so that clients do not cache its absence.
  publishNotReadyAddresses: true
  selector:
    {{- include "tdserve.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 7340, targetPort: grpc }
    - { name: direct, port: 7342, targetPort: direct }
    - { name: metrics, port: 9340, targetPort: metrics }
