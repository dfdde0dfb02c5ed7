"""Gets an image's bytes: inline from the request, or from a host that the config allows."""

import asyncio
import base64
import fnmatch
import functools
import re
import ssl
from collections.abc import Sequence

import httpx

from servicer.processing.chat.content import ImagePart
from servicer.protocol import limits
from servicer.protocol.errors import InvalidRequestError

_NUMERIC = re.compile(r"[\d.*]+")


def is_url(part: ImagePart) -> bool:
    return isinstance(part.source, str) and part.source[:8].lower().startswith(("http:", "https:"))


def inline_bytes(part: ImagePart) -> bytes:
    """Return the bytes of an image that was sent as bytes, base64 or a data URL."""
    source = part.source
    location = part.location
    if isinstance(source, bytes):
        _require_size(len(source), location)
        return source
    encoded = source.partition(";base64,")[2] if source[:5].lower() == "data:" else source
    _require_size(len(encoded) * 3 // 4, location)
    joined = "".join(encoded.split())
    try:
        if data := base64.b64decode(joined + "=" * (-len(joined) % 4), "-_", validate=True):
            return data
    except ValueError:
        pass
    raise InvalidRequestError(
        f"The image at {location} has no base64 data. Send it as data:image/png;base64,…", location
    )


async def fetch(part: ImagePart, hosts: Sequence[str]) -> bytes:
    """Download an image from one of `hosts`, within the limits of size and time."""
    location = part.location

    def refusal(cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"The image at {location} cannot be fetched: {cause}.", location)

    try:
        url = httpx.URL(str(part.source))
        if not _is_allowed(url, hosts):
            raise refusal(
                f"{url.host[:200]!r} is not in the server's image_hosts. Send the image as data"
            )
        # Nothing is decompressed, because a small response could grow without bound.
        headers = {"accept-encoding": "identity"}
        verify = await asyncio.to_thread(_ssl_context)
        async with (
            asyncio.timeout(limits.IMAGE_FETCH_S),
            httpx.AsyncClient(verify=verify, trust_env=False, timeout=None) as client,
            client.stream("GET", url, headers=headers) as response,
        ):
            if response.status_code != 200:
                redirect = ", and redirects are not followed" if response.is_redirect else ""
                raise refusal(f"its host answers with status {response.status_code}{redirect}")
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                _require_size(len(data), location)
            return bytes(data)
    except TimeoutError:
        raise refusal(f"it took over {limits.IMAGE_FETCH_S:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
        raise refusal(f"{type(error).__name__}: {error!s:.200}") from None


def _is_allowed(url: httpx.URL, hosts: Sequence[str]) -> bool:
    """Whether the URL matches an entry of `hosts`.

    An entry without a port allows only the scheme's default port. A numeric entry, such as `10.*`,
    matches no host name.
    """
    host, port = _split_host_port(url.netloc.decode())
    is_numeric = _NUMERIC.fullmatch(host)
    return any(
        fnmatch.fnmatchcase(host, pattern) and allowed_port in (port, "*")
        for pattern, allowed_port in map(_split_host_port, hosts)
        if is_numeric or pattern == "*" or not _NUMERIC.fullmatch(pattern)
    )


def _split_host_port(authority: str) -> tuple[str, str]:
    host, *port = re.split(r":(?=[\d*]+$)", authority)
    return host.strip("[]"), "".join(port)


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _require_size(size: int, location: str) -> None:
    limits.require_at_most(size, limits.IMAGE_BYTES, f"bytes in the image at {location}", location)
