"""A real LDAP server on loopback, with TLS."""

import base64
import socket
import subprocess

import pytest
import trustme

from tests.labs.support import free_ports, require, wait_until

BASE = "dc=example,dc=org"
PASSWORD = "s3cret (and long)"
PEOPLE = {
    "ann": {"displayName": "Änne-Marie Lee", "mail": "a.lee@example.com"},
    "bob": {"displayName": "<b>0b</b>"},
    "bea": {"displayName": "Bea Roy", "mail": "bea@example.com"},
}
_CONFIG = """\
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/inetorgperson.schema
modulepath /usr/lib/ldap
moduleload back_mdb
TLSCertificateFile {folder}/cert.pem
TLSCertificateKeyFile {folder}/key.pem
database mdb
suffix {base}
rootdn cn=reader,{base}
rootpw "{password}"
directory {folder}
access to * by users read by * auth
"""


class DirectoryLab:
    def __init__(self, folder):
        self.port = free_ports(2)  # Plain with STARTTLS, and the next for ldaps.
        self.ca_file = folder / "ca.pem"
        self.config = f"ldap-dn: cn=reader,{BASE}\nldap-base-dn: {BASE}\n"


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _entries():
    yield f"dn: {BASE}\nobjectClass: dcObject\nobjectClass: organization\no: example\n"
    for user, values in PEOPLE.items():
        lines = (
            f"{key}:: {base64.b64encode(text.encode()).decode()}\n" for key, text in values.items()
        )
        yield f"dn: uid={user},{BASE}\nobjectClass: inetOrgPerson\ncn: x\nsn: x\n{''.join(lines)}"


@pytest.fixture(scope="session")
def directory(tmp_path_factory):
    require("slapd", "slapadd", "ldapsearch")
    folder = tmp_path_factory.mktemp("ldap")
    lab, authority = DirectoryLab(folder), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(lab.ca_file)
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    config = folder / "slapd.conf"
    config.write_text(_CONFIG.format(folder=folder, base=BASE, password=PASSWORD))
    subprocess.run(
        ["/usr/sbin/slapadd", "-f", config], input="\n".join(_entries()).encode(), check=True
    )
    urls = f"ldap://127.0.0.1:{lab.port} ldaps://127.0.0.1:{lab.port + 1}"
    with subprocess.Popen(["/usr/sbin/slapd", "-d", "0", "-f", config, "-h", urls]) as server:
        try:
            wait_until(lambda: _is_listening(lab.port + 1), "slapd")
            yield lab
        finally:
            server.terminate()
