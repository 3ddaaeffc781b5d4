# One training run on Kubernetes, with the roles of cluster.yaml. See docs/cluster.md. It has never been applied.
# It needs KubeRay 1.6 or later, a ReadWriteMany claim named raypipe-shared, and nodes labelled raypipe/role.
# The claim is not made here, so that deleting the job cannot delete the runs.
# Jobs share the SQLite caches in RAYPIPE_HOME, so the claim's file locks must work across nodes.
# Otherwise set llm_judge.cache and retriever.cache to a Redis URL.
# Fill in the two values that start with REPLACE_.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe
spec:
  entrypoint: >-
    python -m jobs.train tree-grpo/qwen2.5-3b-multi-hop
    run.dir=/mnt/shared/runs/qwen2.5-3b-multi-hop
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to read the dashboard
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # The operator makes the token, and gives it to every pod.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 600
    headGroupSpec:
      rayStartParams:
        resources: '"{\"raypipe_roles\": 1}"'
        # The queue and four versions of the weights, 30 GB each at 14B.
        object-store-memory: "160000000000"
        disable-usage-stats: "true"
      template:
        spec:
          restartPolicy: Never
          nodeSelector: {raypipe/role: head}  # on demand, no GPU
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: raypipe-shared}
            # For the object store and NCCL.
            # What is used counts against the pod's memory.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 256Gi}
          containers:
            - name: ray
              image: &image REPLACE_IMAGE  # built from the Dockerfile
              env:
                - {name: MLFLOW_TRACKING_URI, value: REPLACE_MLFLOW_URI}  # a server that outlives the job
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}
                - &home {name: RAYPIPE_HOME, value: /mnt/shared/raypipe}
                - &models {name: HF_HOME, value: /mnt/shared/huggingface}
                - &token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
                - {name: shm, mountPath: /dev/shm}
              resources:
                limits: {cpu: "40", memory: 320Gi}
    workerGroupSpecs:
      - groupName: learner
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"raypipe_learner\": 8}"'
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {raypipe/role: learner}  # on demand, 8 GPUs of 80 GB
            tolerations: &gpu [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: [*home, *models, *token]
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "88", memory: 1000Gi, nvidia.com/gpu: "8"}
      - groupName: generator
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"raypipe_generator\": 4}"'
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {raypipe/role: generator}  # spot, 4 GPUs of 48 GB
            tolerations: *gpu
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: [*home, *models, *token]
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "40", memory: 320Gi, nvidia.com/gpu: "4"}
      - groupName: retriever
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"raypipe_retriever\": 1}"'
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {raypipe/role: retriever}  # on demand, 4 GPUs of 24 GB
            tolerations: *gpu
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: [*home, *models, *token]
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4"}
      - groupName: tool  # for tools.spread
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"raypipe_tool\": 32}"'
        template:
          spec:
            restartPolicy: Never
            nodeSelector: {raypipe/role: tool}  # on demand, no GPU, and more than 32 cores
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                env: [*home, *models, *token]
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "32", memory: 100Gi}
