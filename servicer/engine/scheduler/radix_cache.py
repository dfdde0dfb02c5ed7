"""The prefix cache's index: a radix tree over tokens that tracks stored states and evicts them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from servicer.engine.scheduler.capabilities import ModelCapabilities
from servicer.engine.scheduler.output import CacheOp, DropState, KeepSpan, PrefixSource, SplitSpan
from servicer.engine.scheduler.sequence import Sequence, common_prefix_length
from servicer.protocol.kv_transfer import Prefix
from servicer.protocol.prefix_keys import BLOCK_TOKENS, Tokens, prefix_keys

# The longest span of one node. Splitting a span copies it, so this bounds the copy.
SPAN_TOKENS = 1024
# A node has two buffers for each layer, and Metal allows about half a million.
MAX_NODES = 1024


@dataclass(eq=False)
class RadixNode:
    """A run of tokens in the tree, with the ids of the states that are stored for it."""

    parent: "RadixNode | None"
    start: int
    tokens: Tokens
    # The prefix keys of the blocks that end in this node.
    keys: list[int]
    span: int
    # The state snapshot at the node's end, for a model that is not rewindable.
    snapshot: int | None = None
    children: dict[int, "RadixNode"] = field(default_factory=dict)
    last_used: int = 0
    # The furthest start of a reply among the sequences that were inserted through this node.
    reply_start: int = 0
    # Whether the node is part of a reply that the conversation's next turn did not contain.
    is_abandoned: bool = False
    # Whether the node's conversation has later state snapshots.
    is_superseded: bool = False
    # Whether conversations diverge at the node's end, or a system prompt ends there.
    is_branch_point: bool = False
    # Set only on a root.
    cache_salt: str = ""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def has_superseded_snapshot(self) -> bool:
        return self.snapshot is not None and self.is_superseded and not self.is_branch_point


class RadixCache:
    """A radix tree for each cache salt, with one eviction order over all of them.

    The tree holds no tensors. It passes each change to `emit`, for the executor to apply.
    """

    def __init__(
        self, capabilities: ModelCapabilities, namespace: str, emit: Callable[[CacheOp], None]
    ) -> None:
        self.nbytes = 0
        # Changes whenever the content does.
        self.version = 0
        # Called with each stored prefix from which a conversation is likely to continue.
        self.on_stored: Callable[[Prefix], None] = lambda prefix: None
        self._capabilities = capabilities
        self._namespace = namespace
        self._emit = emit
        self._roots: dict[str, RadixNode] = {}
        self._nodes: dict[RadixNode, None] = {}
        self._states = itertools.count(1)
        self._clock = itertools.count(1)

    def new_state(self) -> int:
        """Return an unused id for a span or a state snapshot."""
        return next(self._states)

    def find(self, tokens: Tokens, cache_salt: str) -> PrefixSource:
        """Return the longest prefix of `tokens` that can be restored."""
        spans: list[int] = []
        length = count = 0
        snapshot = None
        for node, reached in self._walk(tokens, cache_salt):
            spans.append(node.span)
            if self._capabilities.rewindable or (node.snapshot is not None and reached == node.end):
                length = reached
                count = len(spans)
                snapshot = node.snapshot
        return PrefixSource(length, tuple(spans[:count]), snapshot=snapshot)

    def touch(self, tokens: Tokens, cache_salt: str) -> int:
        """Mark the matching nodes as used, and return how many tokens match, restorable or not."""
        now = next(self._clock)
        matched = 0
        for node, reached in self._walk(tokens, cache_salt):
            node.last_used = now
            matched = reached
        return matched

    def keys(self) -> frozenset[int]:
        """Return the key of each prefix that can be restored."""
        if self._capabilities.rewindable:
            return frozenset(key for node in self._nodes for key in node.keys)
        found: set[int] = set()
        for node in self._nodes:
            holder = node if node.snapshot is not None else None
            while holder and not holder.keys:
                holder = holder.parent
            if holder:
                found.add(holder.keys[-1])
        return frozenset(found)

    def insert(self, sequence: Sequence, length: int) -> None:
        """Store what is new in a sequence's first `length` tokens, and take over its snapshots."""
        if not length:
            return
        tokens = sequence.tokens()[:length]
        cache_salt = sequence.request.cache_salt
        keys = prefix_keys(tokens, self._namespace, cache_salt, sequence.keys)
        cuts = sorted({*sequence.snapshots, length})
        reply_start = sequence.reply_start
        now = next(self._clock)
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
                self._emit(KeepSpan(child.span, sequence.id, start, end))
            else:
                shared = common_prefix_length(child.tokens, tokens[start:stop])
                is_stored = self._capabilities.rewindable and start + shared == length
                if shared < len(child.tokens) and not is_stored:
                    child = self._split(child, shared)
            if start < reply_start:
                self._classify_siblings(node, child)
            node = child
            node.last_used = now
            node.is_abandoned = False
            node.reply_start = max(node.reply_start, reply_start)
            node.is_branch_point |= node.end == sequence.system_end
            node.is_superseded = node.end < reply_start and node.end not in sequence.snapshots
            if (snapshot := sequence.snapshots.pop(node.end, None)) is not None:
                self._set_snapshot(node, snapshot)
        self.version += 1
        for cut in cuts:
            if cut in (sequence.system_end, reply_start, length):
                self.on_stored(Prefix(tokens, keys, cache_salt).cut(cut))

    def shrink(self, limit_bytes: int) -> None:
        """Evict until the cache is within `limit_bytes`.

        Abandoned replies and superseded state snapshots go first, and then the least recently used
        leaves.
        """
        while self._nodes and (self.nbytes > limit_bytes or len(self._nodes) > MAX_NODES):
            node = min(
                (node for node in self._nodes if not node.children or node.has_superseded_snapshot),
                key=lambda node: (
                    not (node.is_abandoned or node.children),
                    node.last_used,
                    node.start,
                ),
            )
            if node.children:
                self._set_snapshot(node, None)
            else:
                if self._capabilities.rewindable and not node.is_abandoned:
                    excess = -((limit_bytes - self.nbytes) // self._capabilities.cost.span_bytes)
                    if 0 < excess < len(node.tokens):
                        self._split(node, len(node.tokens) - excess)
                self._remove(node)
            self.version += 1

    def clear(self) -> None:
        for node in self._nodes:
            self._set_snapshot(node, None)
            self._emit(DropState(node.span))
        self._nodes.clear()
        self._roots.clear()
        self.nbytes = 0
        self.version += 1

    def _walk(self, tokens: Tokens, cache_salt: str) -> Iterator[tuple[RadixNode, int]]:
        """Yield each node on the path of `tokens`, with how many tokens match up to its end."""
        node = self._roots.get(cache_salt)
        reached = 0
        while node and reached == node.end < len(tokens):
            if (child := node.children.get(int(tokens[reached]))) is None:
                return
            node = child
            reached += common_prefix_length(node.tokens, tokens[reached:])
            yield node, reached

    def _classify_siblings(self, parent: RadixNode, taken: RadixNode) -> None:
        """Mark each sibling of `taken`, the child that a prompt continued through.

        A sibling that begins within a prompt is another conversation, so the parent is a branch
        point. Any other sibling is an abandoned reply.
        """
        for sibling in parent.children.values():
            if sibling is taken or sibling.is_abandoned:
                continue
            if sibling.reply_start > parent.end:
                parent.is_branch_point = True
                continue
            branch = [sibling]
            for node in branch:
                node.is_abandoned = True
                branch += node.children.values()

    def _attach(self, parent: RadixNode, tokens: Tokens, keys: list[int]) -> RadixNode:
        node = RadixNode(parent, parent.end, tokens, keys, self.new_state())
        parent.children[int(tokens[0])] = node
        self._nodes[node] = None
        return node

    def _split(self, node: RadixNode, length: int) -> RadixNode:
        """Move the node's first `length` tokens into a new parent, and return that parent."""
        assert node.parent is not None
        blocks = (node.start + length) // BLOCK_TOKENS - node.start // BLOCK_TOKENS
        head = self._attach(node.parent, node.tokens[:length], node.keys[:blocks])
        head.last_used = node.last_used
        head.reply_start = node.reply_start
        head.is_abandoned = node.is_abandoned
        node.parent = head
        node.start = head.end
        node.tokens = node.tokens[length:]
        node.keys = node.keys[blocks:]
        head.children[int(node.tokens[0])] = node
        self._emit(SplitSpan(node.span, length, head.span))
        return head

    def _set_snapshot(self, node: RadixNode, snapshot: int | None) -> None:
        size = self._capabilities.cost.snapshot_bytes(node.end)
        if node.snapshot is not None:
            self._emit(DropState(node.snapshot))
            self.nbytes -= size
        node.snapshot = snapshot
        if snapshot is not None:
            self.nbytes += size

    def _remove(self, node: RadixNode) -> None:
        """Remove a leaf, and each ancestor that can then restore no prefix."""
        while node.parent is not None:
            self._set_snapshot(node, None)
            self._emit(DropState(node.span))
            self.nbytes -= len(node.tokens) * self._capabilities.cost.span_bytes
            del self._nodes[node], node.parent.children[int(node.tokens[0])]
            node = node.parent
            if self._capabilities.rewindable or node.children or node.snapshot is not None:
                break
        if node.parent is None and not node.children:
            del self._roots[node.cache_salt]
