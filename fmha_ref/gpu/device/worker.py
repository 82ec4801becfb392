"""The process that holds a GPU runtime. It answers a Device's requests until that closes the channel."""

import contextlib
import resource
import socket
import sys

from fmha_ref.gpu.device.apis import APIS
from fmha_ref.gpu.device.driver import Driver, DriverError
from fmha_ref.gpu.device.wire import receive, send
from fmha_ref.problem.errors import Unavailable


def serve(api: str, channel: socket.socket) -> None:
    driver = None
    while True:
        request = receive(channel)
        try:
            driver = driver or Driver(APIS[api])
            send(channel, {"result": getattr(driver, request.pop("method"))(**request)})
        except Unavailable as error:
            send(channel, {"error": str(error), "status": error.status if isinstance(error, DriverError) else None})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an expected answer, not worth a core file
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
