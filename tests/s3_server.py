"""A real S3 server (moto) on loopback, which can be stopped and started with its content intact.

It can also refuse credentials as expired, lack conditional writes, and have a slow uplink.
"""

import io
import logging
import os
import threading
import time
import uuid

import fsspec
from moto.server import ThreadedMotoServer


class S3Server:
    def __init__(self, host="127.0.0.1"):
        self._host, self._port, self._link = host, 0, threading.Lock()
        self.reset()

    def reset(self):
        self.expired = set()  # access keys
        self.has_conditions = True
        self.uplink_bytes_per_s = None  # of all connections together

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
        self._moto, self._server._server.app = self._server._server.app, self._answer
        self._port = self._server.get_host_and_port()[1]

    def _answer(self, request, respond):
        request["wsgi.input"] = io.BytesIO(b"".join(self._received(request)))
        is_conditional = {"HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"} & request.keys()
        if any(f"={key}/" in request.get("HTTP_AUTHORIZATION", "") for key in self.expired):
            status, code = "400 Bad Request", "ExpiredToken"
        elif is_conditional and not self.has_conditions:
            status, code = "501 Not Implemented", "NotImplemented"
        else:
            return self._moto(request, respond)
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def _received(self, request):
        """Read a request's body no faster than the link allows, so that its sender has to wait."""
        left = int(request.get("CONTENT_LENGTH") or 0)
        while left and (piece := request["wsgi.input"].read(min(left, 2**14))):
            left -= len(piece)
            if rate := self.uplink_bytes_per_s:
                with self._link:
                    time.sleep(len(piece) / rate)
            yield piece

    def stop(self):
        self._server.stop()
        self._server._server.server_close()

    def new_bucket(self):
        url = f"s3://bucket-{uuid.uuid4().hex}"
        fsspec.filesystem("s3").mkdir(url)
        return url
