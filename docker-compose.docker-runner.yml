# Runs trials and benchmark jobs as containers:
#
#   export DOCKER_GID=$(stat -c %g /var/run/docker.sock)
#   export COMPOSE_FILE=docker-compose.yml:docker-compose.docker-runner.yml
#   docker compose up --wait
#
# Whoever has the engine's socket is root on this machine. With this file, that is
# optimizer-service, and the admin token may have it run any image.
services:
  optimizer-service:
    environment:
      TRIMTAB_RUNNER: docker
      TRIMTAB_DOCKER_NETWORK: ${COMPOSE_PROJECT_NAME}_trials
    # With Docker Desktop or a rootless engine, the socket's group is 0 inside a container.
    group_add: ["${DOCKER_GID:-0}"]
    volumes:
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    networks:
      trials:
        # The name that Morphling's clients dial.
        aliases: [morphling-db-manager.morphling-system]

networks:
  trials:
