"""TLS for gRPC."""

import ssl
from pathlib import Path

import grpc

from triptych_common.errors import StartupError
from triptych_common.settings import ModelSettings, ServerSettings


def check_certificate(certificate: str, key: str | None, flags: str) -> None:
    """Raises a StartupError that names `flags` unless the files are a usable certificate and key.

    uvicorn's and gRPC's own errors for a bad file name neither the file nor the cause.
    """
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise StartupError(f"{flags} are not a PEM certificate and its unencrypted key") from None
    except OSError as error:
        raise StartupError(f"cannot read {flags}: {error.strerror}") from None


def server_credentials(settings: ModelSettings) -> grpc.ServerCredentials | None:
    """The TLS credentials that a gRPC server listens with, or None for plain text."""
    pair = _own_pair(settings)
    mutual = settings.grpc_mutual_tls
    if mutual and not (pair and settings.grpc_tls_ca):
        raise StartupError("--grpc-mutual-tls needs --grpc-tls-cert, --grpc-tls-key and --grpc-tls-ca")
    return grpc.ssl_server_credentials([pair], _authorities(settings) if mutual else None, mutual) if pair else None


def channel_credentials(settings: ServerSettings) -> grpc.ChannelCredentials | None:
    """The TLS credentials for calls to other services, or None for plain text."""
    authorities = _authorities(settings)
    return grpc.ssl_channel_credentials(authorities, *_own_pair(settings) or ()) if authorities else None


def _own_pair(settings: ServerSettings) -> tuple[bytes, bytes] | None:
    """This service's private key and certificate, in the order that gRPC takes them, or None."""
    key = settings.grpc_tls_key
    certificate = settings.grpc_tls_cert
    if not (key or certificate):
        return None
    if not (key and certificate):
        raise StartupError("--grpc-tls-cert and --grpc-tls-key go together")
    check_certificate(certificate, key, "--grpc-tls-cert and --grpc-tls-key")
    return Path(key).read_bytes(), Path(certificate).read_bytes()


def _authorities(settings: ServerSettings) -> bytes | None:
    """The contents of --grpc-tls-ca, or None."""
    if not (path := settings.grpc_tls_ca):
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise StartupError(f"--grpc-tls-ca {path} holds no PEM certificate") from None
    except OSError as error:
        raise StartupError(f"cannot read --grpc-tls-ca {path}: {error.strerror}") from None
    return Path(path).read_bytes()
