# A KubeRay job: DML+ on CIFAR-10 with eight GPU workers. Push infra/Dockerfile's image, and name it
# below. The secret `mood` holds MOOD_STORAGE, PREFECT_API_URL, MLFLOW_TRACKING_URI and AWS_*.
# Checked: it parses, and `mood` accepts its entrypoint's flags. It has never met Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mood
spec:
  entrypoint: mood benchmark cifar10 --method dml-plus --device cuda --workers 4
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          containers:
            - name: head
              image: mood:0.1.0
              envFrom: [{ secretRef: { name: mood } }]
              resources:
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 8
        minReplicas: 8
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: mood:0.1.0
                envFrom: [{ secretRef: { name: mood } }]
                resources:
                  limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
