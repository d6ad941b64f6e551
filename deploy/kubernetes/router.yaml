# vllm-router, which sends a prompt to the replica that has had its prefix, unless that one is far
# busier than another. deploy/container/router.Dockerfile builds its image.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pagoda-router
spec:
  replicas: 1 # Each knows only the prefixes that it has routed itself.
  selector:
    matchLabels: {app: pagoda-router}
  template:
    metadata:
      labels: {app: pagoda-router}
    spec:
      serviceAccountName: pagoda-router
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: registry.example/vllm-router:0.1.17
          args:
            - --policy=cache_aware
            # Under its five tries, so that no request spends them all on a replica that has gone.
            - --cb-failure-threshold=2
            - --log-level=warning
            - --host=0.0.0.0
            - --port=8000
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8000
            - --selector=app=pagoda
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: pagoda-router
spec:
  selector: {app: pagoda-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pagoda-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pagoda-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pagoda-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pagoda-router}
subjects:
  - {kind: ServiceAccount, name: pagoda-router}
