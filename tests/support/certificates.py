"""An HTTPS server on loopback, whose certificate the system does not know."""

import ipaddress
import ssl
import threading
from contextlib import contextmanager
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from trainrig.provision.rehearsal.wire import Reply, Server


@contextmanager
def serving_tls(folder, body):
    """Yields its URL and the path of its certificate."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    valid = {"not_valid_before": datetime(2020, 1, 1), "not_valid_after": datetime(2099, 1, 1)}
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, **valid).add_extension(address, False)
    pem, path = serialization.Encoding.PEM, folder / "loopback.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    with Server() as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answer = lambda request: Reply(200, body)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.url.replace("http", "https"), str(path)
        server.shutdown()
