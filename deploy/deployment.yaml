# Replicas that each fit on one machine. See docs/cluster.md for the Secret, the image and GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: text-generation
spec:
  replicas: 2
  progressDeadlineSeconds: 2400 # above the start-up probe's 30 minutes
  selector:
    matchLabels: {app: text-generation}
  template:
    metadata:
      labels: {app: text-generation}
    spec:
      terminationGracePeriodSeconds: 120 # the pause below, 90 s of drain, and time to exit
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: server
          image: text-generation-server
          env:
            - {name: MODEL_ID, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: text-generation, key: api-key}
          ports:
            - {name: http, containerPort: 3000}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # Not /health, which fails while shards restart. A kill would lose the requests that wait for them.
          livenessProbe:
            tcpSocket: {port: http}
          lifecycle:
            preStop: # after SIGTERM new requests are refused, so let the Service forget this pod first
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}} # for NCCL
---
apiVersion: v1
kind: Service
metadata:
  name: text-generation
spec:
  selector: {app: text-generation}
  ports:
    - {name: http, port: 80, targetPort: http}
