"""The admission webhook's certificate. It signs itself, and only the API server is told of it."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trimtab_core.access.credentials import write_private

CERTIFICATE, KEY = "webhook.crt", "webhook.key"
_LIFE = timedelta(days=3650)
_RENEWED_WITHIN = timedelta(days=365)
_CLOCK_SKEW = timedelta(days=1)


def ensure_certificate(folder: Path, host: str) -> None:
    """Keeps the one in the folder, unless it is for another host or near its end."""
    now, names = datetime.now(UTC), x509.SubjectAlternativeName([x509.DNSName(host)])
    if (folder / CERTIFICATE).exists() and (folder / KEY).exists():
        old = x509.load_pem_x509_certificate((folder / CERTIFICATE).read_bytes())
        is_for_host = any(each.value == names for each in old.extensions)
        if is_for_host and old.not_valid_after_utc > now + _RENEWED_WITHIN:
            return
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "trimtab-webhook")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFE)
        .add_extension(names, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_private(folder / KEY, secret.decode())
    write_private(folder / CERTIFICATE, certificate.public_bytes(pem).decode())
