# It needs the Secret pagoda-database, and an image that the cluster can pull.
# See docs/guide/install.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pagoda
spec:
  replicas: 3
  serviceName: pagoda-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: pagoda}
  template:
    metadata:
      labels: {app: pagoda}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than the pause before the signal and the shutdown timeout together.
      terminationGracePeriodSeconds: 150
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pagoda
          image: registry.example/pagoda:0.1.0
          args:
            - serve
            - Qwen/Qwen3-8B
            - --device=cuda
            - --state-dir=/ledger/state
            - --shutdown-timeout=120
            - --log-format=json
          env:
            - name: PAGODA_TENANTS
              valueFrom:
                secretKeyRef: {name: pagoda-database, key: url}
            - name: PAGODA_USAGE_DB
              valueFrom:
                secretKeyRef: {name: pagoda-database, key: url}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: "1"}
          # /livez answers while the model loads, so no startup probe is needed.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # Lets the Service forget the pod before it begins to refuse requests.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ledger, mountPath: /ledger}
            - {name: models, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: ledger} # For rows that wait for the database, which must outlive the pod.
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
    - metadata: {name: models}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# Any replica, for the page, /admin and /v1/usage. Completions are better sent to router.yaml's.
apiVersion: v1
kind: Service
metadata:
  name: pagoda
spec:
  selector: {app: pagoda}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Gives each replica a name, such as pagoda-0.pagoda-replicas, for routers and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: pagoda-replicas
spec:
  clusterIP: None
  selector: {app: pagoda}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pagoda
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: pagoda}
