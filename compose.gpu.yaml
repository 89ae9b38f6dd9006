# docker compose -f compose.yaml -f compose.gpu.yaml up
# Both services use the first card, unless ENCODER_GPU or LLM_GPU names another. LLM_GPU may name several, as in 0,1.
services:
  encoder:
    image: &image triptych:cuda
    build:
      target: cuda
    environment:
      TRIPTYCH_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${ENCODER_GPU:-0}"], capabilities: [gpu]}

  llm:
    image: *image
    environment:
      TRIPTYCH_DEVICE: cuda
    shm_size: 8gb # A limit. Between cards, NCCL needs more than a container's 64 MiB.
    deploy:
      resources:
        reservations:
          devices: # Docker joins the ids with commas, so one entry may hold several.
            - {driver: nvidia, device_ids: ["${LLM_GPU:-0}"], capabilities: [gpu]}

  gateway:
    image: *image
