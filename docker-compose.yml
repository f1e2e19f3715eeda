# Trimtab on one machine: `docker compose up --wait`, then `trimtab connect compose`.
# docs/deployment.md has the rest.
name: trimtab

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    options: {max-size: 20m, max-file: "2"}

x-trimtab: &trimtab
  <<: *confined
  image: ${TRIMTAB_IMAGE:-trimtab:dev}
  # The `secrets` service builds it.
  pull_policy: never
  tmpfs: [/tmp]
  volumes:
    - &secrets secrets:/run/secrets/trimtab:ro

x-addresses: &addresses
  TRIMTAB_LISTEN_HOST: 0.0.0.0
  TRIMTAB_SECRETS_DIR: /run/secrets/trimtab
  TRIMTAB_COLLECTOR_ADDR: metrics-collector:8900
  TRIMTAB_SWITCH_ADDR: switch-service:8899
  TRIMTAB_BRAIN_ADDR: brain-service:50001
  TRIMTAB_OPTIMIZER_ADDR: optimizer-service:9996

x-settings: &settings
  <<: *addresses
  TRIMTAB_MONGO_URL_FILE: /run/secrets/trimtab/mongo-url
  TRIMTAB_NATS_URL_FILE: /run/secrets/trimtab/nats-url
  TRIMTAB_MAX_BULK_SIZE: ${TRIMTAB_MAX_BULK_SIZE:-}
  TRIMTAB_MAX_EVENTS_SIZE: ${TRIMTAB_MAX_EVENTS_SIZE:-}
  # Upstream's clients can send no token. The ports are published on loopback only.
  TRIMTAB_OPEN_COMPATIBLE_APIS: "true"

x-patience: &patience
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 5m

# Not Python, which would take more time to start than the service takes to answer.
x-ready: &ready
  <<: *patience
  test:
    - CMD
    - bash
    - -c
    - >-
      exec 3<>/dev/tcp/127.0.0.1/$$TRIMTAB_HTTP_PORT
      && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && read -r _ status _ <&3 && ((status == 200))

x-service: &service
  <<: *trimtab
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck: *ready
  networks: [default, servers]
  depends_on:
    mongodb-user: {condition: service_completed_successfully}
    nats: {condition: service_healthy}

services:
  # Makes the tokens and logins on the first start, and keeps them afterwards.
  secrets:
    <<: *confined
    image: ${TRIMTAB_IMAGE:-trimtab:dev}
    build: .
    pull_policy: never
    command: [trimtab-setup, volumes, /volumes]
    environment:
      TRIMTAB_EVENT_CONSUMERS: ${TRIMTAB_EVENT_CONSUMERS:-}
    network_mode: none
    volumes:
      - secrets:/volumes/secrets
      - nats:/volumes/nats
      - reader-token:/volumes/reader

  mongodb:
    <<: *confined
    image: mongo:8.0
    user: "999:999"
    # The cache's default is half the machine's memory, which belongs to the jobs.
    command: [mongod, --auth, --bind_ip_all, --quiet, --wiredTigerCacheSizeGB=0.5]
    environment:
      # The image sets this to 0, with which MongoDB stops at once on Linux 6.19 or later.
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    restart: unless-stopped
    stop_grace_period: 1m
    networks: [servers]
    tmpfs: [/tmp, /data/configdb]
    volumes:
      - mongodb:/data/db
    healthcheck:
      <<: *patience
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/27017"]

  mongodb-user:
    <<: *trimtab
    command: [trimtab-setup, mongodb, /run/secrets/trimtab/mongo-url]
    network_mode: service:mongodb
    depends_on:
      secrets: {condition: service_completed_successfully}
      mongodb: {condition: service_started}

  nats:
    <<: *confined
    image: nats:2-alpine
    user: "10001:10001"
    command: [nats-server, --config=/var/lib/nats/nats.conf, --js, --store_dir=/var/lib/nats]
    restart: unless-stopped
    ports: ["127.0.0.1:4222:4222"]
    volumes:
      - nats:/var/lib/nats
    healthcheck:
      <<: *patience
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  metrics-collector:
    <<: *service
    command: [metrics-collector]
    environment:
      <<: *settings
      TRIMTAB_HTTP_PORT: 8901
      # Notifications link to the console at this URL, or else at its published port.
      TRIMTAB_CONSOLE_URL: ${TRIMTAB_CONSOLE_URL:-}
      TRIMTAB_CONSOLE_ADDR: 127.0.0.1:9091
    ports: ["127.0.0.1:8900:8900", "127.0.0.1:8901:8901"]

  switch-service:
    <<: *service
    command: [switch-service]
    environment: {<<: *settings, TRIMTAB_HTTP_PORT: 8903}
    ports: ["127.0.0.1:8899:8899"]

  brain-service:
    <<: *service
    command: [brain-service]
    environment: {<<: *settings, TRIMTAB_HTTP_PORT: 8904}
    ports: ["127.0.0.1:50001:50001"]

  optimizer-service:
    <<: *service
    command: [optimizer-service]
    environment: {<<: *settings, TRIMTAB_HTTP_PORT: 8902}
    ports:
      - 127.0.0.1:9996:9996
      - 127.0.0.1:6799:6799
      - 127.0.0.1:6789:6789
      - 127.0.0.1:8902:8902
    volumes:
      - *secrets
      - optimizer:/var/lib/trimtab

  trimtab-console:
    <<: *service
    command: [trimtab-console]
    environment:
      <<: *addresses
      TRIMTAB_HTTP_PORT: 9091
      TRIMTAB_CONSOLE_URL: ${TRIMTAB_CONSOLE_URL:-}
    networks: [default]
    ports: ["127.0.0.1:9091:9091"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v2.55.1
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --web.config.file=/run/secrets/trimtab/prometheus-web.yml
      - --storage.tsdb.path=/prometheus
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - reader-token:/run/secrets/trimtab:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *patience
      # It asks for the login even here, and every user of the machine can read a command line.
      test: [CMD-SHELL, "wget -O /dev/null http://127.0.0.1:9090/-/ready 2>&1 | grep -q ' 401 '"]
    depends_on:
      secrets: {condition: service_completed_successfully}

networks:
  default:
  servers: {internal: true}

volumes:
  secrets:
  reader-token:
  mongodb:
  nats:
  optimizer:
  prometheus:
