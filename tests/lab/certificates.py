"""Private certificate authorities, and the tlshd.conf that points at what they issue."""

import datetime
import ipaddress
import itertools
from collections import namedtuple
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM

Identity = namedtuple("Identity", "certificate private_key serial_number")


def _in_days(days):
    return datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=days)


def _subject(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _alternative_name(name):
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


class Authority:
    """Keeps its files in `directory`. `certificate` is what a trust store must hold."""

    def __init__(self, directory, name="Lab CA"):
        self._directory, self._name = Path(directory), name
        self._numbers = itertools.count(1)
        self._key = ec.generate_private_key(ec.SECP256R1())
        extension = x509.BasicConstraints(ca=True, path_length=None)
        self.certificate = self._sign(name, self._key, extension, (-30, 30)).certificate

    def _write(self, contents, mode=0o644):
        path = self._directory / f"{next(self._numbers)}.pem"
        path.write_bytes(contents)
        path.chmod(mode)
        return path

    def _sign(self, name, key, extension, days):
        certificate = (
            x509.CertificateBuilder()
            .subject_name(_subject(name))
            .issuer_name(_subject(self._name))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(_in_days(days[0]))
            .not_valid_after(_in_days(days[1]))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        secret = key.private_bytes(
            PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        files = self._write(certificate.public_bytes(PEM)), self._write(secret, 0o600)
        return Identity(*files, certificate.serial_number)

    def issue(self, *names, days=(-1, 1)):
        """For these host names and addresses. `days` is when it is valid, counted from now."""
        extension = x509.SubjectAlternativeName([_alternative_name(name) for name in names])
        return self._sign(names[0], ec.generate_private_key(ec.SECP256R1()), extension, days)

    def revoke(self, identity):
        """The file of a revocation list that holds it."""
        entry = x509.RevokedCertificateBuilder().serial_number(identity.serial_number)
        revocations = (
            x509.CertificateRevocationListBuilder()
            .issuer_name(_subject(self._name))
            .last_update(_in_days(-1))
            .next_update(_in_days(1))
            .add_revoked_certificate(entry.revocation_date(_in_days(-1)).build())
            .sign(self._key, hashes.SHA256())
        )
        return self._write(revocations.public_bytes(PEM))


def tlshd_conf(identity=None, side="client", **files):
    """The text of one. Each further argument is a key, such as `truststore`, without "x509."."""
    if identity:
        files = {"certificate": identity.certificate, "private_key": identity.private_key, **files}
    settings = "".join(f"x509.{key}= {path}\n" for key, path in files.items())
    return f"[authenticate.{side}]\n{settings}"
