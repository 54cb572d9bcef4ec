# docker compose up                                   one container
# docker compose --profile cluster up                 a server, workers, PostgreSQL and SeaweedFS
# docker compose --profile cluster --profile gpu up   and a worker with a GPU
# See docs/guides/deployment.md.

name: onnxweave

x-process: &process
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-access: &access
  ONNXWEAVE_TOKENS: ${ONNXWEAVE_TOKENS:?set it to a secret of your own, in the environment or in .env}

x-keys: &keys
  AWS_ACCESS_KEY_ID: onnxweave
  AWS_SECRET_ACCESS_KEY: ${STORAGE_PASSWORD:-onnxweave}

x-stores: &stores
  <<: *keys
  AWS_ENDPOINT_URL: http://storage:8333
  ONNXWEAVE_STORAGE_URL: s3://onnxweave
  ONNXWEAVE_DATABASE_URL: postgresql://onnxweave:${DATABASE_PASSWORD:-onnxweave}@database/onnxweave

x-worker: &worker
  <<: *process
  command: [worker]
  environment: *stores
  healthcheck:
    disable: true # A worker has no port. The server's /health shows its heartbeat.
  depends_on:
    server:
      condition: service_started

services:
  onnxweave:
    <<: *process
    profiles: [""] # It runs only when no profile is chosen.
    environment: *access
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["data:/data"]

  server:
    <<: *process
    profiles: [cluster, gpu]
    command: [serve, --no-worker]
    environment:
      <<: [*access, *stores]
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on:
      database:
        condition: service_healthy
      storage:
        condition: service_healthy

  worker:
    <<: *worker
    profiles: [cluster]
    deploy:
      replicas: ${WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        EXTRAS: "[${GPU_EXTRA:-gpu}]"
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  database:
    image: postgres:15
    profiles: [cluster, gpu]
    restart: unless-stopped
    environment:
      POSTGRES_USER: onnxweave
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:-onnxweave}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=onnxweave]
      interval: 5s
      start_period: 60s

  storage:
    image: chrislusf/seaweedfs:4.18
    profiles: [cluster, gpu]
    restart: unless-stopped
    command:
      - server
      - -s3
      - -ip=storage
      - -ip.bind=0.0.0.0
      - -master.telemetry=false
      # Volumes of 1 GB that take no room until they are written, as many as the disk holds.
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -volume.max=0
    environment: *keys # The bucket is made by the first write.
    volumes: ["storage:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

volumes:
  data:
  database:
  storage:
