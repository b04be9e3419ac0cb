# Copy .env.example to .env and set its variables. Then:
#   docker compose up -d --build --scale worker=2
#   docker compose exec api errands keys create me --role operator
name: errands

x-environment: &environment
  ERRANDS_CONFIG: /agents/errands.toml
  ERRANDS_DATABASE_URL: postgresql://errands:${POSTGRES_PASSWORD:?see .env.example}@postgres/errands
  ERRANDS_REDIS_URL: redis://:${REDIS_PASSWORD:?see .env.example}@redis
  ERRANDS_AUDIT_KEY: ${ERRANDS_AUDIT_KEY:?see .env.example}

x-server: &server
  restart: unless-stopped
  logging: {driver: local}  # Docker's default driver never rotates its files.

x-errands: &errands
  <<: *server
  build:
    context: .
    args:
      TOOL_PACKAGES: ${TOOL_PACKAGES:-}
  init: true
  environment: *environment
  volumes:
    - type: bind
      source: ${AGENTS_FOLDER:-./deploy/agents}
      target: /agents
      read_only: true
      bind: {create_host_path: false}
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-health: &health
  interval: 5s
  timeout: 5s
  start_period: 60s

services:
  postgres:
    <<: *server
    image: postgres:18
    environment:
      POSTGRES_USER: errands
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see .env.example}
    shm_size: 256mb
    stop_grace_period: 60s
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      <<: *health
      # Use TCP: the temporary server that initializes a new database accepts Unix socket connections and then stops.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, errands]

  redis:
    <<: *server
    image: redis:8
    command: [redis-server, --save, "", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?see .env.example}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?see .env.example}
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, ping]

  migrate:
    <<: *errands
    command: [errands, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *errands
    command: [errands, api, --host, 0.0.0.0, --port, "8000", --metrics-port, "8001"]
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/readyz')"]

  worker:
    <<: *errands
    command: [errands, worker, --metrics-host, 0.0.0.0, --metrics-port, "8002"]
    environment:
      <<: *environment
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:?see .env.example}
    env_file:
      - {path: .env.worker, required: false}
    # A worker that is killed during an unsafe call leaves a dead letter, `unknown_outcome`.
    stop_grace_period: ${WORKER_STOP_GRACE:-150s}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8002/metrics').read()"]

  # Prometheus and Alertmanager have no authentication: keep their ports on loopback.
  prometheus:
    <<: *server
    image: prom/prometheus:v3.13.5
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *server
    image: prom/alertmanager:v0.35.1
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./deploy/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    <<: *server
    image: grafana/grafana:13.4.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?see .env.example}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/errands.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  postgres:
  prometheus:
  alertmanager:
  grafana:
