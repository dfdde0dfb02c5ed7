"""The least body that each HTTP route which generates text will take."""

HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    "/v1/completions": {"prompt": "hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO},
    "/v1/responses": {"input": HELLO},
    "/api/chat": {"messages": HELLO},
}
