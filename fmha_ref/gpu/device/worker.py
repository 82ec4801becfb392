"""The process that holds a GPU runtime. It answers a Device's requests until that closes the channel."""

import contextlib
import resource
import sys
from multiprocessing.connection import Connection

from fmha_ref.gpu.device.apis import APIS
from fmha_ref.gpu.device.driver import Driver, DriverError
from fmha_ref.problem.errors import Unavailable


def serve(api: str, channel: Connection) -> None:
    """A request names a method of `Driver`. The answer is its result, or an error message and the runtime's status."""
    driver = None
    while True:
        method, arguments = channel.recv()
        try:
            driver = driver or Driver(APIS[api])
            channel.send({"result": getattr(driver, method)(**arguments)})
        except Unavailable as error:
            status = error.status if isinstance(error, DriverError) else None
            channel.send({"error": str(error), "status": status})


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an expected answer, not worth a core file
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(sys.argv[1], Connection(int(sys.argv[2])))
