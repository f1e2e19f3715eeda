"""Real certificates, made with the commands that docs/security.md gives."""

import shutil
import subprocess
from pathlib import Path

from trimtab import Tls

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc")


def openssl(*arguments, **options):
    command = ["openssl", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.file, self._key = self.folder / "ca.crt", self.folder / "ca.key"
        openssl(
            *("req", "-x509", *_NEW_KEY, "-subj", f"/CN={self.folder.name}"),
            *("-addext", "keyUsage=keyCertSign", "-keyout", self._key, "-out", self.file),
        )

    def issue(self, name, *, hosts="IP:127.0.0.1", uses="serverAuth,clientAuth", days=30):
        """Also writes NAME.pem, with both the key and the certificate, as MongoDB wants them."""
        cert, key, both = (self.folder / f"{name}.{end}" for end in ("crt", "key", "pem"))
        request = openssl(
            *("req", "-new", *_NEW_KEY, "-subj", f"/CN={name}", "-keyout", key),
            *("-addext", f"subjectAltName={hosts}", "-addext", f"extendedKeyUsage={uses}"),
        )
        openssl(
            *("x509", "-req", "-CA", self.file, "-CAkey", self._key, "-days", days),
            *("-copy_extensions", "copy", "-out", cert),
            input=request,
        )
        both.write_bytes(key.read_bytes() + cert.read_bytes())
        return Tls(self.file, cert, key)

    def issue_to_folder(self, folder, *names):
        """The folder `tls` that Compose and Kubernetes take, good for loopback and these names."""
        own = self.issue("tls", hosts=",".join(["IP:127.0.0.1", *(f"DNS:{n}" for n in names)]))
        folder.mkdir()
        for file in (own.ca_file, own.cert_file, own.key_file):
            shutil.copy(file, folder)
        return folder
