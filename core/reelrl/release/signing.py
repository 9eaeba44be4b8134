"""Sign SHA256SUMS with an elliptic-curve key, as `openssl dgst -sha256 -sign` does, and check such a signature."""

import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from reelrl.errors import InputError
from reelrl.files import atomic
from reelrl.release.sums import SIGNATURE, SUMS

PASSWORD = "REELRL_KEY_PASSWORD"
_MAKE_KEY = "make one with `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out private.pem`"
_ALGORITHM = ec.ECDSA(hashes.SHA256())


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Read a PEM key. An encrypted one takes its password from the environment."""
    content = _read(path)
    if b"PUBLIC KEY" in content and b"PRIVATE KEY" not in content:
        raise InputError(f"--key {path} is a public key; sign with the private one")
    password = os.environ.get(PASSWORD, "").encode() if b"ENCRYPTED" in content else None
    try:
        key = serialization.load_pem_private_key(content, password)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        if password is not None:
            raise InputError(f"--key {path} is encrypted; put its password in {PASSWORD}") from error
        raise InputError(f"--key {path} is not a private key in PEM form; {_MAKE_KEY}") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"--key {path} is not an elliptic-curve key; {_MAKE_KEY}")
    return key


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """Read a PEM key."""
    if b"PRIVATE KEY" in (content := _read(path)):
        raise InputError(f"--key {path} is a private key; give the public one, from `openssl pkey -in {path} -pubout`")
    try:
        key = serialization.load_pem_public_key(content)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"--key {path} is not a public key in PEM form; ask the release's author for it") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"--key {path} is not an elliptic-curve key; ask the release's author for theirs")
    return key


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"--key {path}: {error.strerror}; check the path") from error


def write_signature(root: Path, key: ec.EllipticCurvePrivateKey) -> None:
    with atomic(root / SIGNATURE) as scratch:
        scratch.write_bytes(key.sign((root / SUMS).read_bytes(), _ALGORITHM))


def signature_problem(root: Path, public_key: Path) -> str | None:
    """Say why the folder's SHA256SUMS is not what the key's owner signed, or return None if it is."""
    key = read_public_key(public_key)
    if absent := [name for name in (SUMS, SIGNATURE) if not (root / name).is_file()]:
        return f"{absent[0]} does not exist, so nothing shows who made this release"
    try:
        key.verify((root / SIGNATURE).read_bytes(), (root / SUMS).read_bytes(), _ALGORITHM)
    except InvalidSignature:
        return f"{SIGNATURE} does not match: {SUMS} was changed after signing, or {public_key} is not the signer's key"
    return None
