#!/usr/bin/env bash
# An MLflow server for a team, with its records and artifacts in one folder:
#   HOST=10.0.0.5 platform/mlflow-server.sh /srv/mlflow
# Then export MLFLOW_TRACKING_URI=http://10.0.0.5:5000 wherever `embodia` is run.
# It has no login, so give it an address that only your cluster reaches.
set -euo pipefail

folder=$(realpath -m "${1:?Give the folder for the records.}")
mkdir -p "$folder"

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI='' MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec mlflow server \
  --host "${HOST:-127.0.0.1}" --port "${PORT:-5000}" --workers "${WORKERS:-4}" \
  --backend-store-uri "${DATABASE:-sqlite:///$folder/mlflow.db}" \
  --artifacts-destination "$folder/artifacts"
