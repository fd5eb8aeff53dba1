# Four machines of two GPUs, with shards and the run in S3. This file is the output of:
#   bronx k8s render --name products --image bronx-gnn --machines 4 --gpus 2 --cpu 16 --memory 64Gi \
#     --secret aws --tracking-uri http://mlflow:5000 \
#     -- train s3://graphs/products --out s3://graphs/runs/products
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: products
  labels:
    app.kubernetes.io/managed-by: bronx
    app.kubernetes.io/instance: products
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: bronx
      app.kubernetes.io/instance: products
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/managed-by: bronx
          app.kubernetes.io/instance: products
---
apiVersion: v1
kind: Service
metadata:
  name: products
  labels:
    app.kubernetes.io/managed-by: bronx
    app.kubernetes.io/instance: products
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/managed-by: bronx
    app.kubernetes.io/instance: products
  ports:
  - name: rendezvous
    port: 29500
---
apiVersion: batch/v1
kind: Job
metadata:
  name: products
  labels:
    app.kubernetes.io/managed-by: bronx
    app.kubernetes.io/instance: products
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 10
  maxFailedIndexes: 0
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        containerName: bronx
        operator: In
        values:
        - 2
  successPolicy:
    rules:
    - succeededIndexes: '0'
  template:
    metadata:
      labels:
        app.kubernetes.io/managed-by: bronx
        app.kubernetes.io/instance: products
    spec:
      restartPolicy: Never
      subdomain: products
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: bronx
        image: bronx-gnn
        command:
        - bronx
        args:
        - train
        - --resume
        - --workers
        - '2'
        - --device
        - cuda
        - s3://graphs/products
        - --out
        - s3://graphs/runs/products
        workingDir: /tmp
        env:
        - name: HOME
          value: /tmp
        - name: USER
          value: bronx
        - name: PET_SHUTDOWN_TIMEOUT
          value: '90'
        - name: MLFLOW_TRACKING_URI
          value: http://mlflow:5000
        - name: PET_NNODES
          value: '4'
        - name: PET_MASTER_ADDR
          value: products-0.products
        - name: PET_MASTER_PORT
          value: '29500'
        - name: PET_NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        envFrom:
        - secretRef:
            name: aws
        resources:
          requests:
            cpu: '16'
            memory: 64Gi
            nvidia.com/gpu: 2
          limits:
            cpu: '16'
            memory: 64Gi
            nvidia.com/gpu: 2
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: shm
          mountPath: /dev/shm
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
      volumes:
      - name: tmp
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
