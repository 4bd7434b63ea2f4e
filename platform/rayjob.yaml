# Trains on Kubernetes with the KubeRay operator. Set the image, the locations and the number of nodes, then:
#   kubectl create secret generic embodia --from-env-file=credentials.env
#   kubectl apply -f platform/rayjob.yaml
# credentials.env holds AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, as needed, AWS_ENDPOINT_URL, HF_TOKEN and
# MLFLOW_TRACKING_URI. Ray sets RAY_ADDRESS for the entrypoint.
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
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/embodia
              envFrom: [{secretRef: {name: embodia}}]
              resources:
                limits: {cpu: "8", memory: 64Gi}
                requests: {ephemeral-storage: 200Gi}  # for the base model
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
                securityContext: {capabilities: {add: [IPC_LOCK]}}  # for RDMA; also add your RDMA resource below
                resources:
                  limits: {cpu: "96", memory: 768Gi, nvidia.com/gpu: "8"}
                  requests: {ephemeral-storage: 600Gi}  # for the base model, and checkpoints on their way to S3
