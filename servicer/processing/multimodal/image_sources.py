"""Gets an image's bytes: from the request, or from a host that the config allows."""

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


def is_address(picture: ImagePart) -> bool:
    return isinstance(picture.source, str) and picture.source[:8].lower().startswith(
        ("http:", "https:")
    )


def given_bytes(picture: ImagePart) -> bytes:
    source, place = picture.source, picture.place
    if isinstance(source, bytes):
        _require_size(len(source), place)
        return source
    encoded = source.partition(";base64,")[2] if source[:5].lower() == "data:" else source
    _require_size(len(encoded) * 3 // 4, place)
    joined = "".join(encoded.split())
    try:
        if data := base64.b64decode(joined + "=" * (-len(joined) % 4), "-_", validate=True):
            return data
    except ValueError:
        pass
    raise InvalidRequestError(
        f"The image at {place} has no base64 data. Send it as data:image/png;base64,…", place
    )


async def fetch(picture: ImagePart, hosts: Sequence[str]) -> bytes:
    place = picture.place

    def refusal(cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"The image at {place} cannot be fetched: {cause}.", place)

    try:
        url = httpx.URL(str(picture.source))
        if not _is_allowed(url, hosts):
            raise refusal(
                f"{url.host[:200]!r} is not in the server's image_hosts. Send the image as data"
            )
        # Nothing is unpacked, as a small reply could grow without bound.
        headers, verify = {"accept-encoding": "identity"}, await asyncio.to_thread(_certificates)
        async with (
            asyncio.timeout(limits.IMAGE_FETCH_S),
            httpx.AsyncClient(verify=verify, trust_env=False, timeout=None) as client,
            client.stream("GET", url, headers=headers) as response,
        ):
            if response.status_code != 200:
                redirect = ", and redirects are not followed" * response.is_redirect
                raise refusal(f"its host answers with status {response.status_code}{redirect}")
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                _require_size(len(data), place)
            return bytes(data)
    except TimeoutError:
        raise refusal(f"it took over {limits.IMAGE_FETCH_S:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
        raise refusal(f"{type(error).__name__}: {error!s:.200}") from None


def _is_allowed(url: httpx.URL, hosts: Sequence[str]) -> bool:
    """An entry without a port allows only the scheme's own, and one of digits no name."""
    host, port = _split(url.netloc.decode())
    is_numeric = _NUMERIC.fullmatch(host)
    return any(
        fnmatch.fnmatchcase(host, pattern) and own in (port, "*")
        for pattern, own in map(_split, hosts)
        if is_numeric or pattern == "*" or not _NUMERIC.fullmatch(pattern)
    )


def _split(authority: str) -> tuple[str, str]:
    host, *port = re.split(r":(?=[\d*]+$)", authority)
    return host.strip("[]"), "".join(port)


@functools.cache
def _certificates() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _require_size(size: int, place: str) -> None:
    limits.require_at_most(size, limits.IMAGE_BYTES, f"bytes in the image at {place}", place)
