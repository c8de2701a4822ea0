# One model over several machines. See docs/cluster.md for the Secret, the image and GPUs.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: text-generation-group
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # A new worker joins the old group. Recreating the group would end the router, which holds the requests.
    restartPolicy: None
    leaderTemplate:
      metadata:
        labels: {app: text-generation-group, role: leader}
      spec:
        terminationGracePeriodSeconds: 120 # above torchrun's --shutdown-timeout, which is above the drain
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: &security {runAsNonRoot: true, fsGroup: 1000}
        containers:
          - name: router
            image: &image text-generation-server
            args: [--shard-host, $(LWS_LEADER_ADDRESS)]
            env:
              - &model {name: MODEL_ID, value: HuggingFaceTB/SmolLM2-1.7B-Instruct}
              - &secret
                name: SHARD_SECRET
                valueFrom:
                  secretKeyRef: {name: text-generation, key: shard-secret}
              - name: API_KEY
                valueFrom:
                  secretKeyRef: {name: text-generation, key: api-key}
            ports:
              - {name: http, containerPort: 3000}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 2Gi}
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
            lifecycle: &pause
              preStop: # after SIGTERM new requests are refused, so let the Service forget this pod first
                exec: {command: [sleep, "5"]}
          # No probes: each shard's launcher watches it, and the router's /health speaks for the group.
          - &shards
            name: shards
            image: *image
            command: [tini, --, torchrun]
            args:
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --master-addr=$(LWS_LEADER_ADDRESS)
              - --master-port=29500
              - --nproc-per-node=1
              - --max-restarts=1000 # it never forgets one; the router's --max-restarts is the real bound
              - --shutdown-timeout=105
              - --no-python
              - text-generation-launcher
            env: [*model, *secret]
            resources:
              requests: {cpu: "4", memory: 8Gi}
              limits: {cpu: "4", memory: 8Gi}
            lifecycle: *pause
            volumeMounts:
              - {name: models, mountPath: /data}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: models, emptyDir: {}}
          - {name: shared-memory, emptyDir: {medium: Memory}} # for NCCL
    workerTemplate:
      metadata:
        labels: {app: text-generation-group, role: worker}
      spec:
        terminationGracePeriodSeconds: 120
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext: *security
        containers: [*shards]
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: text-generation-leader # the LeaderWorkerSet takes its own name for a headless Service
spec:
  selector: {app: text-generation-group, role: leader}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# torchrun's store, gloo and NCCL trust whoever connects, so only the HTTP port is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: text-generation-group
spec:
  podSelector:
    matchLabels: {app: text-generation-group}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: text-generation-group}
    - ports:
        - {port: 3000, protocol: TCP}
