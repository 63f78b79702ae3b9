"""A real S3 server (moto) on loopback, which can be stopped and started with its content intact."""

import logging
import os
import uuid

import fsspec
from moto.server import ThreadedMotoServer


class S3Server:
    def __init__(self, host="127.0.0.1"):
        self._host, self._port = host, 0

    def __enter__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://{self._host}:{self._port}",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-not-to-be-stored",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = ThreadedMotoServer(self._host, self._port, verbose=False)
        self._server.start()
        self._port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()
        self._server._server.server_close()

    def new_bucket(self):
        url = f"s3://bucket-{uuid.uuid4().hex}"
        fsspec.filesystem("s3").mkdir(url)
        return url
