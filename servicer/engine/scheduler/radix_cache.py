"""A tree over tokens that says which states are stored, and which to evict."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import Forget, KeepSpan, Move, Source, SplitSpan
from servicer.engine.scheduler.sequence import Sequence, common_prefix
from servicer.protocol.kv_transfer import Prefix
from servicer.protocol.prefix_keys import BLOCK_TOKENS, Tokens, prefix_keys

# Splitting a span copies it.
SPAN_TOKENS = 1024
# A node has two buffers for each layer, and Metal allows about half a million.
MAX_NODES = 1024


@dataclass(eq=False)
class RadixNode:
    parent: "RadixNode | None"
    start: int
    tokens: Tokens
    # Of the blocks that end in this node.
    keys: list[int]
    span: int
    # The state at its end, for a model that needs one.
    snapshot: int | None = None
    children: dict[int, "RadixNode"] = field(default_factory=dict)
    used: int = 0
    # The furthest start of a reply among the sequences that came through here.
    reply_start: int = 0
    # On a reply that its own conversation went on without.
    dead: bool = False
    # Its conversation has later checkpoints.
    overtaken: bool = False
    # Conversations part here, or a system prompt ends.
    branch_point: bool = False
    # Set on a root.
    cache_salt: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def has_spare_snapshot(self) -> bool:
        return self.snapshot is not None and self.overtaken and not self.branch_point


class RadixCache:
    """A radix tree for each cache salt, with one eviction order over all of them.

    It holds no state itself: each change is passed to `move`, for the executor.
    """

    def __init__(
        self, capabilities: ModelCapabilities, weights: str, move: Callable[[Move], None]
    ) -> None:
        self.nbytes = 0
        # Changes whenever the content does.
        self.version = 0
        # Hears of each opening at which a conversation is likely to go on.
        self.on_stored: Callable[[Prefix], None] = lambda prefix: None
        self._capabilities = capabilities
        self._weights = weights
        self._move = move
        self._roots: dict[str, RadixNode] = {}
        self._nodes: dict[RadixNode, None] = {}
        self._states = itertools.count(1)
        self._clock = itertools.count(1)

    def new_state(self) -> int:
        return next(self._states)

    def find(self, tokens: Tokens, cache_salt: str) -> Source:
        """The longest opening of `tokens` that can be restored."""
        spans: list[int] = []
        length, count, snapshot = 0, 0, None
        for node, reached in self._walk(tokens, cache_salt):
            spans.append(node.span)
            if self._capabilities.rewindable or (node.snapshot is not None and reached == node.end):
                length, count, snapshot = reached, len(spans), node.snapshot
        return Source(length, tuple(spans[:count]), snapshot=snapshot)

    def touch(self, tokens: Tokens, cache_salt: str) -> int:
        """Count as a use, and say how far the tree agrees with `tokens`, restorable or not."""
        now, reached = next(self._clock), 0
        for node, reached in self._walk(tokens, cache_salt):  # noqa: B007
            node.used = now
        return reached

    def keys(self) -> frozenset[int]:
        """The prefix key of each opening that can be restored."""
        if self._capabilities.rewindable:
            return frozenset(key for node in self._nodes for key in node.keys)
        found: set[int] = set()
        for node in self._nodes:
            holder = node if node.snapshot is not None else None
            while holder and not holder.keys:
                holder = holder.parent
            found.update(holder.keys[-1:] if holder else ())
        return frozenset(found)

    def insert(self, sequence: Sequence, length: int) -> None:
        """Store what is new in the first `length` tokens, and take the sequence's checkpoints."""
        if not length:
            return
        tokens, cache_salt = sequence.tokens()[:length], sequence.request.cache_salt
        keys = prefix_keys(tokens, self._weights, cache_salt, sequence.keys)
        cuts = sorted({*sequence.snapshots, length})
        reply_start, now = sequence.reply_start, next(self._clock)
        root = RadixNode(None, 0, np.zeros(0, np.int32), [], span=0, cache_salt=cache_salt)
        node = self._roots.setdefault(cache_salt, root)
        while node.end < length:
            start = node.end
            stop = next(cut for cut in cuts if cut > start)
            if (child := node.children.get(int(tokens[start]))) is None:
                end = min(stop, start + SPAN_TOKENS)
                own_keys = keys[start // BLOCK_TOKENS : end // BLOCK_TOKENS]
                child = self._attach(node, tokens[start:end].copy(), own_keys)
                self.nbytes += len(child.tokens) * self._capabilities.cost.span_bytes
                self._move(KeepSpan(child.span, sequence.id, start, end))
            else:
                shared = common_prefix(child.tokens, tokens[start:stop])
                is_held = self._capabilities.rewindable and start + shared == length
                if shared < len(child.tokens) and not is_held:
                    child = self._split(child, shared)
            if start < reply_start:
                self._judge_siblings(node, child)
            node = child
            node.used, node.dead = now, False
            node.reply_start = max(node.reply_start, reply_start)
            node.branch_point |= node.end == sequence.system_end
            node.overtaken = node.end < reply_start and node.end not in sequence.snapshots
            if (snapshot := sequence.snapshots.pop(node.end, None)) is not None:
                self._set_snapshot(node, snapshot)
        self.version += 1
        for cut in cuts:
            if cut in (sequence.system_end, reply_start, length):
                self.on_stored(Prefix(tokens, keys, cache_salt).cut(cut))

    def shrink(self, limit_bytes: int) -> None:
        """Dead branches and overtaken checkpoints go first, and then the least recently used."""
        while self._nodes and (self.nbytes > limit_bytes or len(self._nodes) > MAX_NODES):
            node = min(
                (node for node in self._nodes if not node.children or node.has_spare_snapshot),
                key=lambda node: (not (node.dead or node.children), node.used, node.start),
            )
            if node.children:
                self._set_snapshot(node, None)
            else:
                if self._capabilities.rewindable and not node.dead:
                    excess = -((limit_bytes - self.nbytes) // self._capabilities.cost.span_bytes)
                    if 0 < excess < len(node.tokens):
                        self._split(node, len(node.tokens) - excess)
                self._remove(node)
            self.version += 1

    def clear(self) -> None:
        for node in self._nodes:
            self._set_snapshot(node, None)
            self._move(Forget(node.span))
        self._nodes.clear()
        self._roots.clear()
        self.nbytes = 0
        self.version += 1

    def _walk(self, tokens: Tokens, cache_salt: str) -> Iterator[tuple[RadixNode, int]]:
        """Each node on the way, and how many of the tokens agree up to its end."""
        node, reached = self._roots.get(cache_salt), 0
        while node and reached == node.end < len(tokens):
            if (child := node.children.get(int(tokens[reached]))) is None:
                return
            node = child
            reached += common_prefix(node.tokens, tokens[reached:])
            yield node, reached

    def _judge_siblings(self, parent: RadixNode, taken: RadixNode) -> None:
        """A prompt went on through `taken`. A sibling is an unused reply, or another's chat."""
        for sibling in parent.children.values():
            if sibling is taken or sibling.dead:
                continue
            if sibling.reply_start > parent.end:
                parent.branch_point = True
                continue
            branch = [sibling]
            for node in branch:
                node.dead = True
                branch += node.children.values()

    def _attach(self, parent: RadixNode, tokens: Tokens, keys: list[int]) -> RadixNode:
        node = RadixNode(parent, parent.end, tokens, keys, self.new_state())
        parent.children[int(tokens[0])] = node
        self._nodes[node] = None
        return node

    def _split(self, node: RadixNode, length: int) -> RadixNode:
        """Give the first `length` tokens to a new parent, and return that."""
        assert node.parent is not None
        blocks = (node.start + length) // BLOCK_TOKENS - node.start // BLOCK_TOKENS
        head = self._attach(node.parent, node.tokens[:length], node.keys[:blocks])
        head.used, head.reply_start, head.dead = node.used, node.reply_start, node.dead
        node.parent, node.start = head, head.end
        node.tokens, node.keys = node.tokens[length:], node.keys[blocks:]
        head.children[int(node.tokens[0])] = node
        self._move(SplitSpan(node.span, length, head.span))
        return head

    def _set_snapshot(self, node: RadixNode, snapshot: int | None) -> None:
        size = self._capabilities.cost.snapshot_bytes(node.end)
        if node.snapshot is not None:
            self._move(Forget(node.snapshot))
            self.nbytes -= size
        node.snapshot = snapshot
        self.nbytes += 0 if snapshot is None else size

    def _remove(self, node: RadixNode) -> None:
        """Remove a leaf, and what above it can then serve nobody."""
        while node.parent is not None:
            self._set_snapshot(node, None)
            self._move(Forget(node.span))
            self.nbytes -= len(node.tokens) * self._capabilities.cost.span_bytes
            del self._nodes[node], node.parent.children[int(node.tokens[0])]
            node = node.parent
            if self._capabilities.rewindable or node.children or node.snapshot is not None:
                break
        if node.parent is None and not node.children:
            del self._roots[node.cache_salt]
