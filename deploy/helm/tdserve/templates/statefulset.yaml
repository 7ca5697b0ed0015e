{{- if and .Values.tls.verifyClients (not .Values.tls.secret) }}
{{- fail "tls.verifyClients needs tls.secret" }}
{{- end }}
{{- if not (or .Values.auth.tokensSecret .Values.tls.verifyClients .Values.insecure) }}
{{- fail "set auth.tokensSecret or tls.verifyClients, or let anyone in the cluster in with insecure=true" }}
{{- end }}
{{- $flags := dict "listen" "0.0.0.0:7340" "health-listen" "0.0.0.0:7341" "metrics-listen" "0.0.0.0:9340" }}
{{- $_ := set $flags "device" (ternary "cuda:0" "cpu" .Values.gpu.enabled) }}
{{- $_ := set $flags "insecure" .Values.insecure }}
{{- /* A folder of its own, since a new volume's root holds lost+found. Empty turns checkpoints off. */}}
{{- $_ := set $flags "data-dir" (ternary "/var/lib/tdserve/data" "" .Values.checkpoints.enabled) }}
{{- $_ := set $flags "checkpoint-interval" .Values.checkpoints.interval }}
{{- $secrets := dict }}
{{- with .Values.auth.tokensSecret }}
{{- $_ := set $secrets "auth" . }}
{{- $_ := set $flags "auth-tokens" "/etc/tdserve/auth/tokens" }}
{{- end }}
{{- with .Values.tls.secret }}
{{- $_ := set $secrets "tls" . }}
{{- $_ := set $flags "tls-cert" "/etc/tdserve/tls/tls.crt" }}
{{- $_ := set $flags "tls-key" "/etc/tdserve/tls/tls.key" }}
{{- end }}
{{- /* Direct lanes are not encrypted. */}}
{{- $_ := set $flags "direct-listen" (ternary "0.0.0.0:7342" "off" (empty .Values.tls.secret)) }}
{{- if .Values.tls.verifyClients }}
{{- $_ := set $flags "tls-client-ca" "/etc/tdserve/tls/ca.crt" }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $_ := merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tdserve.metadata" . | nindent 2 }}
spec:
  serviceName: {{ include "tdserve.name" . }}
  replicas: {{ int .Values.servers }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "tdserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tdserve.selector" . | nindent 8 }}
      annotations:
        {{- $scraping := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9340" }}
        {{- mergeOverwrite $scraping .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.checkpoints.saveSeconds }}
      automountServiceAccountToken: false
      # Other services' variables could look like this server's flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      {{- range $field, $value := pick .Values "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: tdserve
          image: {{ printf "%s:%v" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            {{- range $flag, $value := mergeOverwrite $flags .Values.flags }}
            - name: TDSERVE_{{ upper $flag | replace "-" "_" }}
              {{- /* Helm reads numbers as floats, and would print large ones with an exponent. */}}
              value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 7340 }
            - { name: health, containerPort: 7341 }
            - { name: direct, containerPort: 7342 }
            - { name: metrics, containerPort: 9340 }
          startupProbe:
            grpc: { port: 7341 }
            periodSeconds: 2
            failureThreshold: {{ div (add1 .Values.checkpoints.restoreSeconds) 2 }}
          readinessProbe:
            grpc: { port: 7341 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 7341 }
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            {{- if .Values.checkpoints.enabled }}
            - { name: data, mountPath: /var/lib/tdserve }
            {{- end }}
            {{- range $name, $_ := $secrets }}
            - { name: {{ $name }}, mountPath: /etc/tdserve/{{ $name }}, readOnly: true }
            {{- end }}
      volumes:
        {{- range $name, $secret := $secrets }}
        - name: {{ $name }}
          secret: { secretName: {{ quote $secret }}, defaultMode: 0440 }
        {{- end }}
  {{- if .Values.checkpoints.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.checkpoints.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.checkpoints.size }} }
  {{- end }}
