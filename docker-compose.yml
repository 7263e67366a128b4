# docs/operations.md has the three commands that start this.
x-gemmsmith: &gemmsmith
  build: .
  init: true
  environment:
    GEMMSMITH_DATABASE_URL: postgresql://gemmsmith@postgres/gemmsmith
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in .env}

x-long-running: &long-running
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=200] # docs/operations.md says how many each process needs
    restart: unless-stopped
    environment:
      POSTGRES_USER: gemmsmith
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=gemmsmith]
      interval: 5s
      retries: 12

  migrate:
    <<: *gemmsmith
    command: [migrate]
    depends_on:
      postgres:
        condition: service_healthy

  api:
    <<: [*gemmsmith, *long-running]
    command: [serve, --no-workers, --host, 0.0.0.0]
    ports:
      - 127.0.0.1:8000:8000 # for a proxy that adds TLS
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

  worker:
    <<: [*gemmsmith, *long-running]
    build:
      context: .
      args:
        EXTRA: gpu
    command: [worker]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  postgres:
