"""The settings that point a coding agent at a fleet, for `mlx-fleet launch` and the status page.

They hold no key: each agent is told to read it from KEY_VARIABLE.
"""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

KEY_VARIABLE = "MLX_FLEET_API_KEY"
# An agent needs some key, and a trusted caller's may be anything.
NO_KEY = "unused"
PROVIDER = "mlx-fleet"
MAX_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True, slots=True)
class AgentTarget:
    """The fleet's address, without /v1, and the model that an agent is to use."""

    url: str
    model: str
    context_length: int
    takes_images: bool

    @property
    def output_tokens(self) -> int:
        """The longest reply. Agents keep so much of the context free."""
        return min(MAX_OUTPUT_TOKENS, self.context_length // 4)


@dataclass(frozen=True, slots=True)
class Invocation:
    """A command line, and the variables that it needs besides the key's."""

    arguments: list[str]
    environment: dict[str, str]

    def script(self) -> str:
        """The same as a command for a POSIX shell."""
        lines = [f'{KEY_VARIABLE}="${{{KEY_VARIABLE}:-{NO_KEY}}}"']
        lines += [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        program, *rest = self.arguments
        options = [shlex.join(rest[at : at + 2]) for at in range(0, len(rest), 2)]
        return " \\\n".join([*lines, program, *(f"  {option}" for option in options)])


@dataclass(frozen=True, slots=True)
class Agent:
    """A coding agent, and how to start it against a fleet."""

    title: str
    npm_package: str
    # With less, its own prompt and its reserve leave so little that it compacts all the time.
    least_context: int
    invocation: Callable[[AgentTarget], Invocation]

    def warning(self, target: AgentTarget) -> str:
        if target.context_length >= self.least_context:
            return ""
        return (
            f"{target.model} holds {target.context_length:,} tokens of context, and {self.title} "
            f"needs about {self.least_context:,}. It will compact often, or fail at once. Choose a "
            "model with a longer context, or give this one more memory."
        )


def _claude_code(target: AgentTarget) -> Invocation:
    """Use --settings, since the user's own settings would override the shell's variables."""
    roles = ("MODEL", *(f"DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU")))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        # The user's keys for other providers must not be sent here.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "0" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        **{f"ANTHROPIC_{role}": target.model for role in roles},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
        # Without this, it adds [1m] to the model in the user's settings file.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        # Each of these three would change the start of the prompt between turns.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",
        "ENABLE_TOOL_SEARCH": "false",
    }
    settings = {"apiKeyHelper": f"printenv {KEY_VARIABLE}", "env": variables}
    return Invocation(["claude", "--settings", _json(settings, indent=1)], {})


def _codex(target: AgentTarget) -> Invocation:
    provider = {"name": PROVIDER, "base_url": f"{target.url}/v1", "env_key": KEY_VARIABLE}
    settings = {
        "model": target.model,
        "model_context_window": target.context_length,
        "model_auto_compact_token_limit": target.context_length - target.output_tokens,
        "model_provider": PROVIDER,
        **{f"model_providers.{PROVIDER}.{key}": value for key, value in provider.items()},
    }
    # A string or a number in JSON is one in TOML too.
    options = [word for key, value in settings.items() for word in ("-c", f"{key}={_json(value)}")]
    return Invocation(["codex", *options], {})


def _opencode(target: AgentTarget) -> Invocation:
    model = {
        "limit": {"context": target.context_length, "output": target.output_tokens},
        "modalities": {
            "input": ["text", "image"] if target.takes_images else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {target.model: model},
    }
    name = f"{PROVIDER}/{target.model}"
    config = {"model": name, "small_model": name, "provider": {PROVIDER: provider}}
    return Invocation(["opencode"], {"OPENCODE_CONFIG_CONTENT": _json(config)})


def _json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 65_536, _claude_code),
    "codex": Agent("Codex", "@openai/codex", 32_768, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 32_768, _opencode),
}
