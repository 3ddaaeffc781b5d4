#!/usr/bin/env bash
# Starts MLflow, Prometheus and Grafana on the head of cluster.yaml, after Ray. Safe to run again.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
store=/mnt/shared/mlflow

# One process, since SQLite is on a network file system. Two clusters must not share this folder.
mkdir -p "$store" /tmp/ray/grafana-dashboards
systemctl is-active --quiet raypipe-mlflow ||
  sudo systemd-run --unit raypipe-mlflow --collect --uid "$USER" --property Restart=always \
    --working-directory "$store" \
    --setenv MLFLOW_DISABLE_TELEMETRY=true --setenv MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false \
    "$(command -v mlflow)" server --host 127.0.0.1 --port 5001 --workers 1 \
    --backend-store-uri "sqlite:///$store/mlflow.db" --artifacts-destination "$store/artifacts"

container() {
  local name=raypipe-$1
  shift
  sudo docker rm --force "$name" >/dev/null 2>&1 || true
  sudo docker run --detach --name "$name" --restart unless-stopped --network host "$@"
}

# As root, to read the token. Its own data stays on the head: it does not support NFS.
container prometheus --user root \
  --volume raypipe-prometheus:/prometheus \
  --volume /tmp/ray:/tmp/ray:ro \
  --volume "$HOME/.ray/auth_token:/etc/ray/auth_token:ro" \
  --volume "$here/prometheus.yaml:/etc/prometheus/prometheus.yml:ro" \
  prom/prometheus:v3.5.0 \
  --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus \
  --web.listen-address=127.0.0.1:9090

# Ray's dashboard shows Grafana's panels in frames, without logging in.
container grafana \
  --env GF_SERVER_HTTP_ADDR=127.0.0.1 \
  --env GF_SECURITY_ALLOW_EMBEDDING=true --env GF_AUTH_ANONYMOUS_ENABLED=true \
  --env GF_ANALYTICS_REPORTING_ENABLED=false \
  --volume "$here/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/raypipe.yaml:ro" \
  --volume "$here/grafana-provider.yaml:/etc/grafana/provisioning/dashboards/raypipe.yaml:ro" \
  --volume "$here/grafana-dashboard.json:/dashboards/raypipe/raypipe.json:ro" \
  --volume /tmp/ray/grafana-dashboards:/dashboards/Ray:ro \
  grafana/grafana:12.3.1

for _ in $(seq 150); do
  curl --silent --fail --max-time 5 --output /dev/null http://127.0.0.1:5001/health && exit
  sleep 2
done
echo "MLflow did not start. On the head, see: journalctl --unit raypipe-mlflow" >&2
exit 1
