# Open WebUI -> outlen -> Ollama. See docs/recording.md.
#   docker compose up -d --build
#   docker compose exec ollama ollama pull llama3.2
#   docker compose exec outlen outlen traces --domain chat
name: outlen

services:
  ollama:
    image: ollama/ollama
    volumes: [ollama:/root/.ollama]
    restart: unless-stopped

  outlen:
    build:
      context: ../..
      dockerfile: examples/deploy/Dockerfile
    # To queue as well as record, change collect-traces to serve. No port is published, so only the other containers
    # and this host can connect. They come by the name "outlen", hence --allow-host.
    command: >-
      collect-traces --backend http://ollama:11434 --listen 0.0.0.0:11435 --allow-host outlen
      --domain chat --redact --retain 30d
    volumes: [outlen:/data]
    depends_on: [ollama]
    stop_grace_period: 340s # answers in flight get 300 s, and writing their traces 30 s
    restart: unless-stopped

  open-webui:
    image: openwebui/open-webui:latest
    environment:
      OLLAMA_BASE_URL: http://outlen:11435
    ports: ["127.0.0.1:3000:8080"]
    volumes: [open-webui:/app/backend/data]
    depends_on: [outlen]
    restart: unless-stopped

volumes:
  ollama:
  outlen:
  open-webui:
