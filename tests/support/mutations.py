"""Sends a valid request again and again, each time with one of its values replaced."""

import copy
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.waiting import wait_until

# Each example stands alone, whatever the one before did to its connection.
NEW_CONNECTION = {"connection": "close"}
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**70,
    1e308,
    "",
    "\ud800<|im_end|>",
    [],
    {},
    [[]],
    [{}],
    {"a": []},
]
VALUES = st.sampled_from(ODD_VALUES) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "name", "function", "content"]), inner)
    ),
    max_leaves=5,
)


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def replaced(body, path, value):
    body = owner = copy.deepcopy(body)
    for key in path[:-1]:
        owner = owner[key]
    owner[path[-1]] = value
    return body


def assert_a_reply_or_a_4xx_with_any_value_replaced(api, path, valid, *, fields=(), under=()):
    """`fields` may be added at the top. With `under`, only values at or below that place change."""
    assert api.http.post(path, json=valid).status_code == 200
    targets = [place for place in places(valid) if place[: len(under)] == under]

    @settings(max_examples=150)
    @given(st.sampled_from([*targets, *((name,) for name in fields)]), VALUES, st.booleans())
    def check(target, value, stream):
        body = replaced({**valid, "stream": stream} if "stream" in valid else valid, target, value)
        response = api.http.post(path, content=json.dumps(body), headers=NEW_CONNECTION)
        assert response.status_code in (200, 400, 404), response.text
        assert ('"error":{' in response.text or '{"error":"' in response.text) == response.is_error

    check()
    wait_until(lambda: not api.service.active_requests)
