"""Bounds a request's headers, which uvicorn would gather without end, before any key is seen."""

from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from common.limits import MOST_HEADER_KIB
from endpoints.errors import Failure


class BoundedHeads(HttpToolsProtocol):
    _held = 0  # bytes that have arrived since the parser last passed anything on

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MOST_HEADER_KIB * 1024 and not self.transport.is_closing():
            status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
            message = f"The headers are larger than {MOST_HEADER_KIB} KiB."
            reply = Failure(status, message).response({"connection": "close"})
            lines = [f"HTTP/1.1 {status} {status.phrase}".encode()]
            lines += [b": ".join(header) for header in reply.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", reply.body]))
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._held = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)
