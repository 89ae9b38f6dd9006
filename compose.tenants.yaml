# docker compose -f compose.yaml -f compose.tenants.yaml up
# The folder is mounted, since a mounted file would stay the old one when an editor replaces it.
services:
  gateway:
    environment:
      TRIPTYCH_API_KEY_FILE: /tenants/keys.yaml
      TRIPTYCH_TRUSTED_PEER_KEY: ${TRIPTYCH_TRUSTED_PEER_KEY:?set it to a random key that no client has}
    volumes:
      - type: bind
        source: ${TENANTS_DIR:?set it to the folder that holds keys.yaml}
        target: /tenants
        read_only: true
