# docker compose -f compose.yaml -f compose.gpu.yaml up
# Both services use the first card, unless ENCODER_GPU or LLM_GPU names another.
services:
  encoder:
    environment:
      TRIPTYCH_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${ENCODER_GPU:-0}"], capabilities: [gpu]}

  llm:
    environment:
      TRIPTYCH_DEVICE: cuda
    depends_on:
      encoder: {condition: service_healthy} # The KV cache takes what the encoders leave.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${LLM_GPU:-0}"], capabilities: [gpu]}
