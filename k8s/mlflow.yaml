# An MLflow server for jobs in the same namespace, at http://mlflow:5000. It has no authentication.
# Put in your image's name, then: kubectl apply -f k8s/mlflow.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate} # SQLite takes one server at a time.
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # They would set MLFLOW_PORT to an address, which MLflow takes for its port.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: bronx-gnn
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --port=5000
            - --workers=1
            - --backend-store-uri=sqlite:////mlflow/mlflow.db
            - --artifacts-destination=/mlflow/artifacts
            # Any other name gets 403, while /health still answers. localhost is for kubectl port-forward.
            - --allowed-hosts=mlflow:*,mlflow.$(NAMESPACE):*,mlflow.$(NAMESPACE).svc:*,mlflow.$(NAMESPACE).svc.cluster.local:*,localhost:*,127.0.0.1:*
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
          ports:
            - {name: http, containerPort: 5000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /mlflow}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: mlflow}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: bronx}
      ports:
        - port: 5000
