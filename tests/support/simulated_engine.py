"""The real scheduler over a simulated executor, whose KV cache is the tokens themselves."""

import zlib
from collections import Counter

import numpy as np

from servicer.engine.scheduler import output as steps
from servicer.engine.scheduler.capabilities import HEADROOM_TOKENS, KvCost, ModelCapabilities
from servicer.engine.scheduler.kv_manager import SchedulerLimits
from servicer.engine.scheduler.scheduler import Scheduler
from servicer.engine.scheduler.sequence import PendingKVLoad, Sequence
from servicer.engine.scheduler.speed import PrefillPace
from servicer.protocol.backend import GenerateRequest
from servicer.protocol.errors import FleetError
from servicer.protocol.kv_transfer import KVChunk
from servicer.protocol.prefix_keys import prefix_keys

# A token costs a byte, so that budgets read as tokens.
PLAIN = ModelCapabilities(KvCost(1))
RECURRENT = ModelCapabilities(KvCost(1, recurrent_bytes=500), rewindable=False, packs=False)
NAMESPACE = "simulated"


# After a prompt that starts with this token, the model mostly repeats the token 20 positions back.
COPY = 1000


def next_token(history):
    noise = zlib.crc32(np.array(history, np.int32).tobytes())
    return history[-20] if history[0] == COPY and len(history) > 20 and noise % 41 else noise % 1000


def right_answer(prompt, count):
    history = list(prompt)
    for _ in range(count):
        history.append(next_token(history))
    return history[len(prompt) :]


class SimulatedExecutor:
    """Runs steps on lists of tokens, without MLX, and asserts that each step is consistent."""

    pass_s = 0.01
    # As shares of a pass: what a drafted token costs to verify, and to get from the draft model.
    token_cost = 0.02
    model_cost = 0.1
    # The draft model is wrong at one position in this many.
    model_errs_every = 10

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.rows, self.capacities, self.spans, self.snapshots = {}, {}, {}, {}
        self.inputs, self.pending, self.buckets = {}, {}, ()
        self.uncommitted = {}
        self.prefilled = self.seconds = self.resizes = 0
        self.fails = lambda: False

    @property
    def nbytes(self):
        cost = self.capabilities.cost
        return (
            sum(map(cost.row_bytes, self.capacities.values()))
            + sum(b.slots * cost.row_bytes(b.capacity) for b in self.buckets)
            + cost.span_bytes * sum(map(len, self.spans.values()))
            + sum(cost.snapshot_bytes(len(state)) for state in self.snapshots.values())
        )

    def run(self, step):
        result = steps.ModelRunnerOutput(prefill_s=0.0, decode_s=self.pass_s)
        for op in step.cache_ops:
            self._apply(op)
        self._arrange(step.buckets)
        for restore in step.restores:
            self._restore(restore)
        for prefill in step.prefills:
            self.uncommitted.pop(prefill.sequence, None)
            assert prefill.tokens
            self.rows[prefill.sequence] += prefill.tokens
            assert len(self.rows[prefill.sequence]) <= self.capacities[prefill.sequence]
            self.prefilled += len(prefill.tokens)
            result.prefill_s += len(prefill.tokens) / 200
        for kept in step.snapshots:
            self._apply(kept)
        for join in step.joins:
            self.inputs[join.sequence] = (join.output or join.request.prompt)[-1]
            assert len(self.rows[join.sequence]) == join.length
            del self.capacities[join.sequence]
            self.pending[join.sequence] = []
        if step.joins:
            self._arrange(step.joined_buckets)
        if self.fails():
            affected = {*self.inputs, *(prefill.sequence for prefill in step.prefills)}
            result.failed = dict.fromkeys(affected, RuntimeError("a fault"))
            for sequence in affected:
                self._apply(steps.ReleaseSequence(sequence))
            self.buckets = ()
        active = {
            sequence: self.pending[sequence]
            for bucket in self.buckets
            for sequence in bucket.sequences
            if bucket.priority == step.priority
        }
        for sequence in self.pending.keys() - active.keys():
            result.tokens += self.pending[sequence]
            self.pending[sequence].clear()
        if step.samples_in_prefill:
            assert active.keys() <= {join.sequence for join in step.joins}
            self.prefilled -= len(step.joins)  # a last token is otherwise a decode pass's input
            for sequence in active:
                self.inputs[sequence] = next_token(self.rows[sequence])
                result.tokens.append(steps.SampledToken(sequence, self.inputs[sequence]))
            return result
        if step.collect_only:
            result.decode_s *= any(active.values())
            result.tokens += [pending.pop() for pending in active.values() if pending]
            return result
        drafts = {d.sequence: d for d in step.drafts if d.sequence not in result.failed}
        assert not drafts or (step.eager and not step.joins and not any(active.values()))
        assert drafts.keys() <= active.keys()
        for sequence, pending in active.items():
            row = self.rows[sequence]
            draft_tokens = self._draft_tokens(
                drafts.get(sequence), [*row, self.inputs[sequence]], result
            )
            (bucket,) = (bucket for bucket in self.buckets if sequence in bucket.sequences)
            assert len(row) + HEADROOM_TOKENS <= bucket.capacity
            for accepted, draft_token in enumerate([*draft_tokens, None]):  # noqa: B007
                row.append(self.inputs[sequence])
                self.inputs[sequence] = next_token(row)
                pending.append(steps.SampledToken(sequence, self.inputs[sequence]))
                if draft_token != self.inputs[sequence]:
                    break
            if drafts:
                result.verifications[sequence] = steps.DraftVerification(
                    len(draft_tokens), accepted
                )
            ready = len(pending) if step.eager else len(pending) - 1
            result.tokens += [pending.pop(0) for _ in range(ready)]
        if active:
            self.seconds += result.decode_s
        return result

    def _arrange(self, buckets):
        assert sorted(s for bucket in buckets for s in bucket.sequences) == sorted(self.inputs)
        assert all(0 < len(bucket.sequences) <= bucket.slots for bucket in buckets)
        sizes = {bucket.id: (bucket.slots, bucket.capacity) for bucket in self.buckets}
        self.resizes += sum(
            sizes.get(b.id, (b.slots, b.capacity)) != (b.slots, b.capacity) for b in buckets
        )
        self.buckets = buckets

    def _draft_tokens(self, draft, history, result):
        draft_tokens = list(draft.tokens) if draft else []
        for _ in range(draft.from_model if draft else 0):
            token = next_token(history + draft_tokens)
            errs = (len(history) + len(draft_tokens)) % self.model_errs_every == 0
            draft_tokens.append(token + 1 if errs else token)
            result.draft_s += self.pass_s * self.model_cost
            result.decode_s += self.pass_s * self.model_cost
        result.decode_s += self.pass_s * self.token_cost * len(draft_tokens)
        return draft_tokens

    def _restore(self, restore):
        kv_chunk = restore.kv_chunk
        held = self.uncommitted.get(restore.sequence, [])
        assert len(self.rows[restore.sequence]) + len(held) == restore.start
        held = (
            held + kv_chunk.buffers[restore.start - kv_chunk.start : kv_chunk.end - kv_chunk.start]
        )
        if restore.commits:
            self.rows[restore.sequence] += held
            held = []
        self.uncommitted[restore.sequence] = held

    def _apply(self, op):
        match op:
            case steps.KeepSpan(state, sequence, start, end):
                assert end <= len(self.rows[sequence])
                self.spans[state] = self.rows[sequence][start:end]
            case steps.SplitSpan(state, length, head):
                whole = self.spans[state]
                self.spans[head], self.spans[state] = whole[:length], whole[length:]
            case steps.KeepSnapshot(state, sequence):
                self.snapshots[state] = list(self.rows[sequence])
            case steps.DropState(state):
                del (self.spans if state in self.spans else self.snapshots)[state]
            case steps.ReleaseSequence(sequence):
                del self.rows[sequence]
                for table in (self.inputs, self.capacities, self.pending, self.uncommitted):
                    table.pop(sequence, None)
            case steps.StartSequence(sequence, source, capacity):
                stored = [token for state in source.spans for token in self.spans[state]]
                tokens = (self.rows[source.parent] if source.parent else stored)[: source.length]
                assert len(tokens) == source.length
                if not self.capabilities.rewindable:
                    assert self.snapshots.get(source.snapshot, []) == tokens
                self.rows[sequence] = tokens
                self.capacities[sequence] = capacity


class Answer:
    """Receives one sequence's outputs, as its `send` callback."""

    def __init__(self):
        self.tokens = []
        self.cached = self.finish = self.error = None
        self.drafted = self.accepted = 0

    def __call__(self, item):
        assert not self.ended
        if isinstance(item, FleetError):
            self.error = item
            return
        self.tokens += item.tokens
        self.drafted += item.drafted
        self.accepted += item.accepted
        self.finish = item.finish
        if item.admission:
            self.cached = item.admission.cached_tokens

    @property
    def ended(self):
        return bool(self.finish or self.error)


class SimulatedEngine:
    """Steps a scheduler with prefill chunks of 100 tokens, and checks each step's memory."""

    def __init__(self, capabilities=PLAIN, *, budget=10**6, cache=None, rows=32, speculator=None):
        self.limits = SchedulerLimits(budget, budget if cache is None else cache, rows, 10**6, 0.5)
        options = {"node": "simulated", "namespace": NAMESPACE, "speculator": speculator}
        self.now = 0.0
        options["clock"] = lambda: self.now
        self.scheduler = Scheduler(capabilities, self.limits, PrefillPace(200), **options)
        self.executor = SimulatedExecutor(capabilities)
        self.steps = []
        self._added = 0
        self._deliveries = []

    def add(self, prompt, max_tokens=4, *, request_id=None, **fields):
        self._added += 1
        name = request_id or str(self._added)
        request = GenerateRequest(name, "simulated", tuple(prompt), max_tokens, **fields)
        answer = Answer()
        tokens = np.array(prompt, np.int32)
        keys = prefix_keys(prompt, NAMESPACE, request.cache_salt)
        answer.sequence = Sequence(request, tokens, keys, answer, arrived=self._added)
        self.scheduler.add(answer.sequence)
        return answer

    def offer_kv_load(self, answer, length, *, fails_at=None):
        """Offer a KV load that delivers 64 tokens in each step. Its buffers are the tokens."""
        tokens = answer.sequence.to_prefill[:length].tolist()

        def deliver(position):
            for start in range(position // 64 * 64, length if fails_at is None else fails_at, 64):
                yield
                end = min(start + 64, length)
                has_snapshot = end == length and not self.executor.capabilities.rewindable
                kv_load.received.append(KVChunk(start, end, has_snapshot, "", tokens[start:end]))
            kv_load.has_ended = True

        kv_load = PendingKVLoad(length, lambda position: self._deliveries.append(deliver(position)))
        answer.sequence.kv_load = kv_load
        return answer

    def step(self):
        self._deliveries = [
            kv_chunks for kv_chunks in self._deliveries if next(kv_chunks, 0) is None
        ]
        step = self.scheduler.schedule()
        self.steps.append(step)
        result = self.executor.run(step)
        self.now += result.prefill_s + result.decode_s
        self.scheduler.update(result)
        assert self.executor.nbytes <= self.limits.budget_bytes
        started = self.scheduler.running + self.scheduler.prefilling
        rows = Counter(sequence.request.priority for sequence in started)
        assert max(rows.values(), default=0) <= self.limits.max_rows
        assert self.scheduler.prefix_cache.nbytes <= self.limits.prefix_cache_bytes

    def run(self, until=None):
        for _ in range(50_000):
            if until() if until else not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def ask(self, prompt, max_tokens=4, **fields):
        answer = self.add(prompt, max_tokens, **fields)
        self.run()
        assert answer.tokens == right_answer(prompt, max_tokens)
        return answer


def words(length, seed):
    return np.random.default_rng(seed).integers(0, 1000, length).tolist()
