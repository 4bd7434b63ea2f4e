# Trains on Kubernetes with the KubeRay operator, 1.5.1 or later. Set the image, the locations and the number of
# nodes, then:
#   kubectl create secret generic embodia --from-env-file=credentials.env
#   kubectl apply -f platform/rayjob.yaml
#   kubectl logs --follow job/embodia-train
# credentials.env holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, as needed, AWS_ENDPOINT_URL, HF_TOKEN,
# MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME. Ray sets RAY_ADDRESS for the entrypoint.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: embodia-train
spec:
  entrypoint: >-
    embodia train super-droid --data s3://my-bucket/droid --out s3://my-bucket/runs/super
    --nodes 4 --gpus-per-node 8
  backoffLimit: 3  # if the head is lost, a new cluster resumes the run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to copy the workers' logs, for which their GPUs stay taken
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray does not start without a token, and this has KubeRay make one
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}  # the image's user may write
          volumes: [{name: kept, persistentVolumeClaim: {claimName: embodia-train}}]
          containers:
            - name: head
              image: registry.example.com/embodia
              envFrom: [{secretRef: {name: embodia}}]
              volumeMounts:
                - {name: kept, subPath: ray, mountPath: /tmp/ray}
                - {name: kept, subPath: embodia, mountPath: /home/embodia/.embodia}
              resources:
                limits: {cpu: "8", memory: 64Gi}
                requests: {ephemeral-storage: 200Gi}  # for a base model from the hub
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600  # an evicted pod's ranks save first
            containers:
              - name: worker
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "540"}]
                image: registry.example.com/embodia
                envFrom: [{secretRef: {name: embodia}}]
                # For RDMA, add your RDMA resource below. Only root gets this capability, so also add
                # runAsUser: 0, unless the nodes set no limit on locked memory.
                securityContext: {capabilities: {add: [IPC_LOCK]}}
                resources:
                  limits: {cpu: "96", memory: 768Gi, nvidia.com/gpu: "8"}
                  requests: {ephemeral-storage: 600Gi}  # for the base model, and checkpoints on their way to S3
---
# KubeRay deletes the cluster when the job ends, and before each retry also the pod that `kubectl logs` reads.
# This volume outlives them, with each try's output in ray/session_*/logs/job-driver-*.log, and with EMBODIA_HOME.
# `kubectl delete rayjob embodia-train` keeps it, and `kubectl delete -f` does not.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: embodia-train
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}  # a base model in S3 is copied here too
