"""Open the ports on which reelrl's own servers listen."""

import ipaddress
import socket

from reelrl.errors import InputError


def listen(host: str, port: int, remedy: str) -> socket.socket:
    """Open a port, or raise an InputError that ends with the remedy."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"can't listen on {host}:{port} ({error}); {remedy}") from error


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this machine can reach the listener."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def http_address(host: str, port: int) -> str:
    """Return the URL at which others reach a server that listens on this host and port."""
    host = socket.gethostname() if host in ("0.0.0.0", "::") else host
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
