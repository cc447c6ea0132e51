# One durable Redis and two workers. docs/fleet.md says how to use it.
name: fabula

services:
  redis:
    image: redis:8
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["logs:/data"]
    restart: unless-stopped

  worker:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [worker, --metrics, "0.0.0.0:9464"]
    environment:
      FABULA_REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      AZURE_OPENAI_API_KEY:
      AZURE_OPENAI_ENDPOINT:
      OPENROUTER_API_KEY:
      ANTHROPIC_API_KEY:
    depends_on: [redis]
    deploy: {replicas: 2}
    init: true
    restart: unless-stopped
    stop_grace_period: 190s # a drain takes at most 185

volumes:
  logs:
