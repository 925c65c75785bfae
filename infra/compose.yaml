# A team's services on one host. Put POSTGRES_PASSWORD, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
# and RAY_AUTH_TOKEN (each from `openssl rand -hex 24`) and MOOD_DATA (a folder of datasets) in
# infra/.env, then: docker compose -f infra/compose.yaml up --build
# Checked: `docker compose config` accepts it, and tests/infra/cluster runs the same
# programs as plain processes. The containers have never been started.
name: mood

x-mood: &mood
  image: mood
  pull_policy: never
  restart: unless-stopped

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?set it in infra/.env}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-flows: &flows
  <<: *keys
  MOOD_STORAGE: s3://mood/store
  MLFLOW_TRACKING_URI: http://mlflow:5000
  PREFECT_API_URL: http://prefect:4200/api
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mood
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
      POSTGRES_DB: prefect
    configs:
      - { source: databases, target: /docker-entrypoint-initdb.d/mlflow.sql }
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: pg_isready --host 127.0.0.1 --username mood --dbname mlflow
      interval: 3s
      retries: 40

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -s3 -dir=/data -ip=s3 -volume.max=0 -master.volumeSizeLimitMB=1024 -master.telemetry=false
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *mood
    build: { context: .., dockerfile: infra/Dockerfile }
    pull_policy: build
    restart: on-failure
    command:
      - python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3")
        if "mood" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="mood")
    environment: *keys
    depends_on: [s3]

  prefect:
    <<: *mood
    command: prefect server start --host 0.0.0.0
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://mood:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/mood/ui
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
    ports: ["127.0.0.1:4200:4200"]
    depends_on: &stores
      postgres: { condition: service_healthy }
      bucket: { condition: service_completed_successfully }

  mlflow:
    <<: *mood
    command: >-
      mlflow server --host 0.0.0.0 --artifacts-destination s3://mood/mlflow
      --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
    environment:
      <<: *keys
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mood:${POSTGRES_PASSWORD}@postgres/mlflow
    ports: ["127.0.0.1:5000:5000"]
    depends_on: *stores

  ray-head:
    <<: *mood
    command: ray start --head --block --port 6379 --num-cpus 0 --dashboard-host 0.0.0.0
    environment: *flows
    shm_size: 2gb
    ports: ["127.0.0.1:8265:8265"]
    volumes: &data ["${MOOD_DATA:?set it in infra/.env}:/data:ro"]
    depends_on: *stores

  ray-worker:
    <<: *mood
    command: ray start --block --address ray-head:6379
    environment: *flows
    shm_size: 2gb
    deploy: { replicas: 2 }
    depends_on: [ray-head]

  prefect-worker:
    <<: *mood
    command: sh -c "mood deploy && exec prefect worker start --pool mood"
    environment:
      <<: *flows
      RAY_ADDRESS: http://ray-head:8265
    volumes: *data
    depends_on: [prefect, mlflow, ray-head]

configs:
  databases:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  s3:
