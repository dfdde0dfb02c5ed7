"""Opens and releases the ports of an ingress that has no Serve proxy in front of it."""

import logging

from starlette.types import ASGIApp

from servicer.addresses import is_own_address
from servicer.entrypoints.listener import Listener
from servicer.protocol.listening import ListenOptions
from servicer.serving.service import Service

logger = logging.getLogger(__name__)


class DirectPorts:
    """Keeps a listener that matches the latest options. One that is replaced drains."""

    def __init__(self, service: Service, app: ASGIApp, node_address: str) -> None:
        self.error = ""
        self._service, self._app, self._node_address = service, app, node_address
        self._options: ListenOptions | None = None
        self._listener: Listener | None = None
        self._released: list[Listener] = []

    @property
    def are_open(self) -> bool:
        return self._listener is not None

    @property
    def are_finished(self) -> bool:
        """Whether no request can come through them any more."""
        return not self.are_open and all(listener.is_finished for listener in self._released)

    async def follow(self, options: ListenOptions | None) -> None:
        if options != self._options and self._listener:
            self._listener.release()
            self._released.append(self._listener)
            self._listener = None
        self._options = options
        if options and not self._listener:
            await self._open(options)
        if self._released and self._released[0].is_finished and not self._service.active_requests:
            await self._released.pop(0).stop()

    async def _open(self, options: ListenOptions) -> None:
        if not is_own_address(options.host):  # the config names another Mac's address
            options = options.model_copy(update={"host": self._node_address})
        try:
            listener = Listener(self._service, self._app, options, shares_ports=True)
        except (OSError, RuntimeError) as error:
            if str(error) != self.error:
                logger.error("This Mac's ingress does not listen. %s", error)
            self.error = str(error)
        else:
            self._listener, self.error = await listener.open(), ""
