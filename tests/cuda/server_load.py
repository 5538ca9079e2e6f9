"""`emu-gen serve` in this process, with a dozen callers of different sizes and prompt lengths."""

import base64
import http.client
import io
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from emu_gen.cli.main import main

SIZES = ["1024x1024", "512x512", "1344x768", "256x256", "1024x1024", "768x1024"] * 2


def serve_mixed_load(flags, photo):
    """For each caller, the size asked for and the size received, or the server's error."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    replies = []

    def call_then_stop():
        try:
            _wait_until_listening(port)
            with ThreadPoolExecutor(len(SIZES)) as callers:
                replies.extend(callers.map(lambda n: _call(port, n, photo), range(len(SIZES))))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=call_then_stop, daemon=True).start()
    exit_code = main(["serve", "--no-page", "--port", str(port), *flags])
    return {"exit_code": exit_code, "replies": replies}


def _wait_until_listening(port):
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port)).close()
        except ConnectionRefusedError:
            time.sleep(0.5)


def _call(port, number, photo):
    """Every fourth caller edits, if there is a photograph."""
    size, route = SIZES[number], "generations"
    fields = {"prompt": "a fox " * (1 + 8 * number), "size": size, "seed": number}
    if photo and number % 4 == 0:
        address = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
        route, fields["image"] = "edits", address
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", f"/v1/images/{route}", json.dumps(fields), headers)
    reply = json.load(connection.getresponse())
    if "error" in reply:
        return size, reply["error"]["message"]
    picture = Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"])))
    return size, "{}x{}".format(*picture.size)
