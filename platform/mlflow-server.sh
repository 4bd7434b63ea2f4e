#!/usr/bin/env bash
# An MLflow server for a team, with its records and artifacts in one folder:
#   HOST=10.0.0.5 platform/mlflow-server.sh /srv/mlflow
# Then export MLFLOW_TRACKING_URI=http://10.0.0.5:5000 wherever `embodia` is run.
# It has no login, so give it an address that only your cluster reaches.
# It answers to HOST and to this machine's names and addresses. List any others, such as a DNS alias or a proxy:
#   HOST=0.0.0.0 NAMES=mlflow.lab.example,gateway:8080 platform/mlflow-server.sh /srv/mlflow
set -euo pipefail

folder=$(realpath -m "${1:?Give the folder for the records.}")
mkdir -p "$folder"
host=${HOST:-127.0.0.1} port=${PORT:-5000} own=''
[[ $host == 127.0.0.1 ]] || own="$HOSTNAME ${HOSTNAME%%.*} $(hostname -f || true) $(hostname -I || true)"
[[ $host != *:* ]] || host="[$host]"

# MLflow answers 403 to a Host that is not listed, and to its own pages unless their Origin is listed too.
# A list of hosts replaces its default, loopback and the private ranges, so ours begins with those.
hosts='localhost,localhost:*,127.0.0.1,127.0.0.1:*,0.0.0.0:*,[[]::1]:*,10.*,192.168.*' origins=''
hosts+=$(printf ',172.%d.*' {16..31})
IFS=', ' read -ra names <<<"$host $own ${NAMES:-}"
for name in "${names[@],,}"; do
  [[ $name != *:*:* || $name == '['* ]] || name="[$name]"
  [[ $name =~ :[0-9]+$ ]] || hosts+=",$name:$port" origins+=",http://$name:$port"
  hosts+=",$name" origins+=",http://$name,https://$name"
done
export MLFLOW_SERVER_ALLOWED_HOSTS=${MLFLOW_SERVER_ALLOWED_HOSTS:-$hosts}
export MLFLOW_SERVER_CORS_ALLOWED_ORIGINS=${MLFLOW_SERVER_CORS_ALLOWED_ORIGINS:-${origins#,}}

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=''
export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_ENABLE_AI_GATEWAY=false
# Under uvicorn, its default, MLflow adds an assistant that runs shell commands and calls Docker as it starts.
exec mlflow server --gunicorn-opts '--threads 4 --timeout 300' \
  --host "$host" --port "$port" --workers "${WORKERS:-4}" \
  --backend-store-uri "${DATABASE:-sqlite:///$folder/mlflow.db}" \
  --artifacts-destination "$folder/artifacts"
