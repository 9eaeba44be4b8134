FROM debian:bookworm-slim
WORKDIR /app
COPY shape.png /app/
