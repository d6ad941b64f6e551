# One PostgreSQL, with no standby and no backup. Leave it out if you have one that is looked after.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pagoda-database
spec:
  serviceName: pagoda-database
  selector:
    matchLabels: {app: pagoda-database}
  template:
    metadata:
      labels: {app: pagoda-database}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # The image's postgres.
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: POSTGRES_USER, value: pagoda}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: pagoda-database, key: password}
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
          ports:
            - {name: postgres, containerPort: 5432}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=pagoda]
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: pagoda-database
spec:
  clusterIP: None
  selector: {app: pagoda-database}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
