"""Servers that the tests start on the loopback interface."""

import threading
from contextlib import contextmanager
from functools import partial

import boto3
import fsspec.config
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from tests.support.layouts import free_port


def serve(server):
    threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
    return f"http://127.0.0.1:{server.server_address[1]}"


def start_s3(monkeypatch, bucket, application=None):
    """The server and a client. The environment points every other client at it too."""
    application = application or DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    settings = {
        "ENDPOINT_URL": serve(server),
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "EC2_METADATA_DISABLED": "true",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.client("s3", endpoint_url=settings["ENDPOINT_URL"])
    client.create_bucket(Bucket=bucket)
    return server, client


@contextmanager
def gcs_server(monkeypatch, bucket):
    """Anonymous, and with nothing turned on that would look for Google's own hosts."""
    port = free_port()
    settings = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", int(port), in_memory=True, default_bucket=bucket)
    server.start()
    try:
        yield
    finally:
        server.stop()
