"""A throwaway certificate authority, with a certificate for localhost."""

import subprocess


def make_certificates(folder):
    """Writes ca.pem, and NAME.pem and NAME.key for the names server and client."""

    def request(name, *options):
        key = [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            f"{name}.key",
        ]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        subprocess.run([*command, *options], cwd=folder, check=True, capture_output=True)

    request("ca", "-addext", "keyUsage=keyCertSign")
    for name in ("server", "client"):
        names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
        leaf = ["-addext", names, "-addext", "basicConstraints=CA:FALSE"]
        request(name, "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    return folder
