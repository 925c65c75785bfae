# One image for every role: Ray nodes, Prefect's server and worker, and MLflow's server.
#   docker build -f infra/Dockerfile -t mood .
# Checked: the files that it copies make a wheel that runs. It has never been built.
FROM python:3.11-slim

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY ood_models /src/ood_models
COPY tasks /src/tasks
COPY flows /src/flows
COPY infra /src/infra
RUN pip install --no-cache-dir --constraint /src/infra/constraints.txt '/src[servers]'

RUN useradd --create-home --uid 1000 mood
USER 1000
WORKDIR /home/mood
# With this file a Ray head does not ask the cloud metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false
CMD ["mood", "--help"]
