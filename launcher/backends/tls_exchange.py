"""Sends stdin to a TLS server, and prints its answer. gpulaunch itself has no TLS, and the job's Python does."""

import socket
import ssl
import sys

REFUSED = 3

host, port, ca_file, certificate_file, key_file = sys.argv[1:]
try:
    context = ssl.create_default_context(cafile=ca_file or None)
    if certificate_file:
        context.load_cert_chain(certificate_file, key_file or None, password="")
except OSError as error:
    print("cannot load", ", ".join(filter(None, sys.argv[3:])) + ":", error, file=sys.stderr)
    sys.exit(REFUSED)
try:
    with context.wrap_socket(socket.create_connection((host, int(port))), server_hostname=host) as server:
        server.sendall(sys.stdin.buffer.read())
        sys.stdout.buffer.write(server.makefile("rb").read())
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(REFUSED if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError) else 1)
