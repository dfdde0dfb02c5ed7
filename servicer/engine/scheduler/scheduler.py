"""Decides each step: who starts from what, who prefills, who decodes, and what is kept."""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from servicer.engine.scheduler.capabilities import GROWTH_TOKENS, ModelCapabilities
from servicer.engine.scheduler.output import (
    Decoded,
    DraftVerification,
    Forget,
    Join,
    KeepSnapshot,
    ModelRunnerOutput,
    Move,
    Prefill,
    Release,
    Restore,
    ScheduledEncoderInput,
    SchedulerOutput,
    Source,
    Start,
)
from servicer.engine.scheduler.radix_cache import RadixCache
from servicer.engine.scheduler.sequence import Sequence, for_client
from servicer.engine.scheduler.speculation import MAX_DRAFT_TOKENS, Speculator
from servicer.engine.scheduler.speed import MIN_CHUNK_TOKENS, ChunkSizer, DecodeSpeed, PrefillPace
from servicer.protocol.backend import EngineOutput, FinishReason, SequenceStart
from servicer.protocol.errors import ContextLengthError, MigrationError
from servicer.protocol.fairness import fair_order
from servicer.protocol.prefix_keys import Tokens
from servicer.protocol.status import EngineLoad

# The oldest prompt gets at least one turn in this many, so that short ones cannot starve it.
OLDEST_TURN = 4
# Between the chunks of a long prompt, running sequences decode for this share of a chunk's time.
DECODE_SHARE = 0.2
# Prompts that end in a chunk save a pass each by sharing it, so such a chunk may be larger.
SHARED_CHUNK_SIZE = 3
# Filling the buffers of this many tokens takes no longer than computing one.
COPIES_PER_TOKEN = 64
# Prompt logprobs need a row of logits for every token of the chunk.
MAX_LOGPROB_CHUNK_TOKENS = 128
# A shorter shared stretch is cheaper to compute again than to wait for or to stop at.
WORTH_SHARING_TOKENS = 16
# Padded rows share a block while the longest is within this factor and a growth step of the rest.
LIKE_LENGTH = 1.5
# A row is charged its length and room to grow. The charge rises by this much at a time.
CHARGE_STEP_TOKENS = 64
# Enough to pass the step that failed, and the step ahead of it.
PROBATION_TOKENS = 3
# Verifying copies a padded row, so a longer one does not draft.
PADDED_DRAFT_TOKENS = 4096
# An image that is under way holds its pixels and the tower's state.
MAX_LOOKING = 2
# A smaller budget waits for a sequence that it would leave less room than this to go on.
RESIZE_MARGIN_TOKENS = 4096


@dataclass(frozen=True, slots=True)
class SchedulerLimits:
    budget_bytes: int
    prefix_cache_bytes: int
    max_rows: int
    context_length: int
    chunk_s: float


class Scheduler:
    """A sequence is waiting, then prefilling, then running. The last two hold a row and memory."""

    def __init__(
        self,
        capabilities: ModelCapabilities,
        limits: SchedulerLimits,
        pace: PrefillPace,
        *,
        node: str,
        weights: str,
        speculator: Speculator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.waiting: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        self.running: list[Sequence] = []
        self._moves: list[Move] = []
        self.index = RadixCache(capabilities, weights, self._moves.append)
        self.pace, self.speed = pace, DecodeSpeed()
        self._capabilities, self._limits, self._node, self._clock = (
            capabilities,
            limits,
            node,
            clock,
        )
        self._max_length = capabilities.cost.longest_sequence(
            limits.budget_bytes, limits.context_length
        )
        self._next_limits = limits
        # While the budget changes: the longest that each earlier sequence may still become.
        self._earlier: dict[Sequence, int] = {}
        self._chunk: dict[Sequence, int] = {}
        self._sizer, self._speculator, self._step = ChunkSizer(pace), speculator, SchedulerOutput()
        self._decode_owed_s = 0.0
        self._turns_without_oldest = 0
        # The sequence that waits for memory, and those that have started ahead of it.
        self._blocked: Sequence | None = None
        self._overtakers: set[Sequence] = set()

    @property
    def started(self) -> list[Sequence]:
        return self.running + self.prefilling

    @property
    def sequences(self) -> list[Sequence]:
        return self.started + self.waiting

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self._moves)

    def add(self, sequence: Sequence) -> None:
        needed = self._capabilities.cost.row_bytes(sequence.length + 1 + GROWTH_TOKENS)
        if needed <= (budget := self._next_limits.budget_bytes):
            self.waiting.append(sequence)
            return
        sequence.send(
            ContextLengthError(
                f"The prompt is too long for the memory of {self._node}: its {sequence.length} "
                f"tokens need {needed:,} bytes of KV cache, and the budget is {budget:,} bytes "
                f"(a prompt of {self._max_length - 1})."
            )
        )

    @property
    def is_resizing(self) -> bool:
        return self._limits is not self._next_limits

    def resize(self, limits: SchedulerLimits) -> None:
        """New sequences get the new limits at once, so that they cannot put the change off."""
        self._earlier = {s: self._earlier.get(s, self._max_length) for s in self.sequences}
        self._next_limits, cost = limits, self._capabilities.cost
        self._max_length = cost.longest_sequence(limits.budget_bytes, limits.context_length)

    def schedule(self) -> SchedulerOutput:
        for sequence in self.sequences:
            # One that leaves has sent every token first, so that its state is of use elsewhere.
            if sequence.leaving and not sequence.over and sequence.computed < sequence.length:
                sequence.over = True
                sequence.send(MigrationError("The worker has let go of the stream."))
            if sequence.over:
                self._retire(sequence)
        if self.is_resizing:
            self._try_resize()
        self._grow()
        restores = self._plan_restores()
        self._chunk = self._plan_chunk() if self._decode_owed_s <= 0 or not self.running else {}
        look = self._plan_look()
        prefills = tuple(self._prefill(*member) for member in self._chunk.items())
        snapshots = self._plan_snapshots(restores)
        joins = tuple(
            Join(s.id, s.block, s.request, tuple(s.output))
            for s in self.prefilling
            if s.remaining == self._chunk.get(s, 0) and len(s.output) < s.request.max_tokens
        )
        self.index.shrink(min(self._limits.prefix_cache_bytes, self._room()))
        moves, self._moves[:] = tuple(self._moves), []
        # A token left in the background would wait out the next chunk, or be the last one.
        ending = any(s.leaving or s.computed + 2 >= self._longest(s) for s in self.running)
        step = SchedulerOutput(
            moves,
            restores,
            prefills,
            snapshots,
            joins,
            eager=bool(self.prefilling) or ending,
            look=look,
        )
        self._step = self._with_drafts(step, self._speculator) if self._speculator else step
        return self._step

    def update(self, result: ModelRunnerOutput) -> None:
        by_id = {sequence.id: sequence for sequence in self.started}
        self._note_speeds(result)
        if result.has_seen and (look := self._step.look):
            by_id[look.sequence].seen, by_id[look.sequence].looked = look.image, 0
        for sequence in list(self.prefilling):
            if sequence.id not in result.failed:
                self._advance_prefill(sequence, result)
        for restore in self._step.restores:
            if restore.settles and restore.sequence not in result.failed:
                by_id[restore.sequence].computed = restore.kv_chunk.end
        verdicts = dict(result.verdicts)
        for sequence in () if self._step.only_collects else self.running:
            sequence.computed += 1 + verdicts.get(sequence.id, DraftVerification()).accepted
        for decoded in result.tokens:
            if not (sequence := by_id[decoded.sequence]).over:
                self._deliver(sequence, decoded, verdicts.pop(sequence.id, DraftVerification()))
        for failed, error in result.failed.items():
            self._recover(by_id[failed], error)
        if result.drop_cache:
            self.index.clear()
            self._drop_snapshots(self.started)

    def find(self, tokens: Tokens, cache_salt: str) -> Source:
        """The most of these tokens that is computed, for someone outside."""
        if (
            self._capabilities.decoding == "padded"
        ):  # reading from a padded block copies the whole row
            return self.index.find(tokens, cache_salt)
        return self._find(
            tokens, cache_salt, lambda other: other.reusable_length(tokens, cache_salt)
        )

    def flush_cache(self) -> int:
        for sequence in [sequence for sequence in self.started if sequence.over]:
            self._retire(sequence)
        freed = self.index.nbytes
        self.index.clear()
        return freed

    def load(self) -> EngineLoad:
        limits, pace, speed = self._limits, self.pace, self.speed
        running = sum(not sequence.over for sequence in self.running)
        unready = [sequence for sequence in self.prefilling + self.waiting if not sequence.over]
        # The choices of one prompt are computed once.
        pending = {s.request.prompt_id or s.id: s.remaining for s in reversed(unready)}
        per_token = max(1, self._capabilities.cost.bytes_per_token)
        # An idle engine reports its best. One that looked slow would get no request, and so never
        # be measured again.
        return EngineLoad(
            running=running,
            waiting=len(unready),
            pending_prefill_tokens=sum(pending.values()),
            prefill_tokens_per_s=pace.tokens_per_s if unready else pace.best_tokens_per_s,
            decode_tokens_per_s=speed.tokens_per_s if running else speed.best_tokens_per_s,
            kv_bytes=limits.budget_bytes - self._room() + self.index.nbytes,
            kv_budget_bytes=limits.budget_bytes,
            prefix_cache_bytes=self.index.nbytes,
            max_sequence_tokens=self._max_length,
            prefix_capacity_tokens=min(limits.prefix_cache_bytes, limits.budget_bytes) // per_token,
            kv_capacity_tokens=limits.budget_bytes // per_token,
        )

    # Memory. The prefix index gets what the started sequences leave.

    def _room(self) -> int:
        size = self._capabilities.cost.snapshot_bytes
        snapshots = sum(size(place) for s in self.started for place in s.snapshots)
        return self._room_beside(self.started) - snapshots

    def _room_beside(self, rows: list[Sequence]) -> int:
        held = self._capabilities.rows_bytes((row.block, row.capacity) for row in rows)
        return self._limits.budget_bytes - held

    def _longest(self, sequence: Sequence) -> int:
        limit = self._earlier.get(sequence, self._max_length)
        return min(len(sequence.prompt) + sequence.request.max_tokens, limit)

    def _try_resize(self) -> None:
        wanted = (min(self._longest(s), s.length + RESIZE_MARGIN_TOKENS) for s in self.sequences)
        if max(wanted, default=0) <= self._max_length:
            self._limits, self._earlier = self._next_limits, {}

    def _grow(self) -> None:
        """Make room for each running sequence's next token, at last by preempting the newest."""
        for sequence in self.running:
            reach = sequence.computed + (MAX_DRAFT_TOKENS if self._speculator else 0)
            if reach + GROWTH_TOKENS > sequence.capacity:
                ahead = min(reach + CHARGE_STEP_TOKENS, self._longest(sequence))
                sequence.capacity = ahead + GROWTH_TOKENS
        while self._room_beside(self.started) < 0:
            newest = max(self.started, key=lambda sequence: sequence.arrived)
            self._retire(newest)
            newest.start_over()
            self.waiting.append(newest)
        self._fit_snapshots()

    def _fit_snapshots(self) -> None:
        for sequence in reversed(self.started):
            if sequence.snapshots and self._room() < 0:
                self._drop_snapshots([sequence])

    def _drop_snapshots(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._moves += map(Forget, sequence.snapshots.values())
            sequence.snapshots.clear()

    def _retire(self, sequence: Sequence) -> None:
        """Free its row, and keep its state for a next turn or a retry."""
        if not self._remove(sequence):
            return
        length = min(sequence.computed, sequence.length)
        if length and self._limits.prefix_cache_bytes:
            if not self._capabilities.rewindable:
                if length == sequence.computed and length not in sequence.snapshots:
                    sequence.snapshots[length] = state = self.index.new_state()
                    self._moves.append(KeepSnapshot(state, sequence.id))
                length = max(sequence.snapshots, default=0)
            self.index.insert(sequence, length)
        self._drop_snapshots([sequence])
        self._moves.append(Release(sequence.id))

    def _remove(self, sequence: Sequence) -> bool:
        """Say whether it had started."""
        stage = next(s for s in (self.running, self.prefilling, self.waiting) if sequence in s)
        stage.remove(sequence)
        self._overtakers.discard(sequence)
        return stage is not self.waiting

    # The next chunk of prefill.

    def _plan_chunk(self) -> dict[Sequence, int]:
        seated = self._seated()
        if self._blocked not in seated:
            self._blocked = None
        computing = [sequence for sequence in self.prefilling if not sequence.is_restoring]
        candidates = computing + seated
        if not candidates:
            return {}
        work = {s: s.remaining + s.looked for s in computing}
        work |= {s: s.remaining - max(self._best_source(s).length, s.supplied) for s in seated}
        oldest = min(candidates, key=lambda sequence: sequence.arrived)
        first = oldest if self._turns_without_oldest >= OLDEST_TURN - 1 else None
        order = sorted(work, key=lambda s: (s is not self._blocked, s is not first, work[s]))
        members: list[Sequence] = []
        served, spent, followers = set(), 0, 0
        for sequence in order:
            served.add(sequence)
            if sequence in seated and (leader := self._leader(sequence)):
                sequence, work[leader] = leader, leader.remaining
                followers += 1
            if sequence in members or sequence.is_restoring:
                continue
            starts = sequence not in self.prefilling
            copying = sequence.length // COPIES_PER_TOKEN if starts else 0
            if not (members or spent):
                self._size_chunk(sequence, max(0, sequence.length - 1 - work[sequence]))
            elif not self._may_share(members, sequence, work[sequence], spent + copying):
                served.discard(sequence)
                continue
            if starts and not self._start(sequence):
                continue
            to_compute = 0 if sequence.is_restoring else sequence.remaining
            spent += copying + to_compute
            if to_compute:
                members.append(sequence)
                if len(members) == 1 and spent > SHARED_CHUNK_SIZE * self._sizer.tokens:
                    self._sizer.tokens = max(MIN_CHUNK_TOKENS, self._sizer.tokens - copying)
        self._turns_without_oldest = 0 if oldest in served else self._turns_without_oldest + 1
        is_lone = len(members) == 1 and len(self.sequences) == 1 + followers
        # Never in its first chunk, since requests tend to come together.
        if is_lone and members[0] in self._chunk and not members[0].owes_prompt_logprobs:
            passes_per_s = self.speed.best_tokens_per_s
            self._sizer.lengthen(self._limits.chunk_s, members[0].computed, passes_per_s)
        # Only now are the stops known at which followers wait.
        chunk = {s: s.next_stop - s.computed for s in members}
        if members[1:]:
            return chunk
        return {s: s.fitted_to_images(min(chunk[s], self._sizer.tokens)) for s in chunk}

    def _plan_look(self) -> ScheduledEncoderInput | None:
        """A sequence whose chunk has no tokens gives its turn to an image."""
        if (sequence := next((s for s, count in self._chunk.items() if not count), None)) is None:
            return None
        looking = [other for other in self.prefilling if other.looked]
        if sequence not in looking and len(looking) >= MAX_LOOKING:
            sequence = looking[0]
        self._chunk, sequence.looked = {}, sequence.looked + self._sizer.tokens
        assert sequence.unseen
        return ScheduledEncoderInput(sequence.id, sequence.unseen, self._limits.chunk_s)

    def _seated(self) -> list[Sequence]:
        """The waiting sequences that the free rows are for."""
        free = self._limits.max_rows - len(self.started)
        if not (free and self.waiting):
            return []
        if suspect := next((s for s in self.sequences if s.probation), None):
            # Suspects rejoin one at a time, so that a second failure names the culprit.
            return [suspect] if suspect in self.waiting else []
        return list(itertools.islice(fair_order(self.waiting, self.started), free))

    def _size_chunk(self, sequence: Sequence, context: int) -> None:
        self._sizer.size(self._limits.chunk_s, context)
        if sequence.owes_prompt_logprobs:
            self._sizer.tokens = min(self._sizer.tokens, MAX_LOGPROB_CHUNK_TOKENS)

    def _may_share(
        self, members: list[Sequence], sequence: Sequence, work: int, spent: int
    ) -> bool:
        """Only whole prompts share a chunk, so that none waits for a part of a long one."""
        alone = any(
            s.owes_prompt_logprobs or s.probation or s.request.images
            for s in (*members[:1], sequence)
        )
        fits = spent + work <= SHARED_CHUNK_SIZE * self._sizer.tokens
        return fits and not alone and (not members or members[0].remaining <= self._sizer.tokens)

    def _best_source(self, sequence: Sequence) -> Source:
        """The most of its opening that is computed, in the index or in a started sequence."""
        if sequence.owes_prompt_logprobs:
            return Source()
        return self._find(sequence.to_prefill, sequence.request.cache_salt, sequence.shared_with)

    def _find(
        self, tokens: Tokens, cache_salt: str, shared_with: Callable[[Sequence], int]
    ) -> Source:
        best = self.index.find(tokens, cache_salt)
        for other in self.started:
            length = min(shared_with(other), other.computed)
            if not self._capabilities.rewindable:
                length = max((place for place in other.snapshots if place <= length), default=0)
            if length > best.length:
                best = Source(length, parent=other.id, snapshot=other.snapshots.get(length))
        return best

    def _leader(self, sequence: Sequence) -> Sequence | None:
        """A prefill in progress that is about to compute more of this sequence's opening."""
        if sequence.owes_prompt_logprobs or sequence.probation or not self.prefilling:
            return None
        known = self._best_source(sequence).length
        for other in self.prefilling:
            shared = min(sequence.shared_with(other), len(other.to_prefill))
            if other.is_restoring and shared < other.supplied and not self._capabilities.rewindable:
                continue  # it will have no checkpoint there
            gain = shared - (known if other.is_restoring else max(known, sequence.supplied))
            worthwhile = gain >= WORTH_SHARING_TOKENS or 0 < gain == sequence.remaining - known
            if worthwhile and other.computed < shared:
                if not self._capabilities.rewindable:
                    other.stops.add(shared)
                return other
        return None

    def _start(self, sequence: Sequence) -> bool:
        """Give the sequence a row and its cached opening, if memory allows."""
        if not self._reserve(sequence):
            return False
        source = self._best_source(sequence)
        in_index = self.index.touch(sequence.to_prefill, sequence.request.cache_salt)
        branch = max([in_index, *map(sequence.shared_with, self.started)])
        wanted = len(sequence.prompt) + sequence.request.max_tokens
        self._moves.append(Start(sequence.id, source, min(sequence.capacity, wanted)))
        self.waiting.remove(sequence)
        self.prefilling.append(sequence)
        self._fit_snapshots()
        sequence.computed = source.length
        if not self._capabilities.rewindable:
            self._plan_stops(sequence, branch)
        if sequence.supply and sequence.supplied >= source.length + WORTH_SHARING_TOKENS:
            sequence.supply.place = source.length
            sequence.supply.order(source.length)
        else:
            self._admit(sequence)
        return True

    def _admit(self, sequence: Sequence) -> None:
        sequence.supply = None
        if not sequence.admitted:
            sequence.admitted = True
            cached = min(sequence.computed, len(sequence.prompt))
            admission = SequenceStart(self._node, cached, self._clock() - sequence.arrived)
            sequence.send(EngineOutput(admission=admission))

    def _reserve(self, sequence: Sequence) -> bool:
        """One may pass a sequence that waits for memory, if that still fits when its elders end."""
        sequence.capacity = sequence.length + GROWTH_TOKENS
        blocked = self._blocked
        passing = [blocked, *self._overtakers] if blocked and blocked is not sequence else []
        for block in self._blocks_for(sequence):
            sequence.block = block
            if min(self._room_beside([*rows, sequence]) for rows in (self.started, passing)) >= 0:
                if passing:
                    self._overtakers.add(sequence)
                else:
                    self._blocked = None
                return True
        if blocked is None or sequence.arrived < blocked.arrived:
            self._blocked, self._overtakers = sequence, set()
        return False

    def _blocks_for(self, sequence: Sequence) -> list[int]:
        """The blocks that it may decode in. Its own number stands for a new one."""
        if self._capabilities.decoding == "unpadded":
            return [0]
        lengths: dict[int, list[int]] = {}
        for other in self.started if self._capabilities.decoding == "padded" else ():
            lengths.setdefault(other.block, [sequence.length]).append(other.length)
        alike = [b for b, n in lengths.items() if max(n) <= LIKE_LENGTH * min(n) + GROWTH_TOKENS]
        return [*alike, sequence.id]

    def _plan_stops(self, sequence: Sequence, branch: int) -> None:
        """A model that cannot rewind needs a checkpoint wherever a later prompt may branch off."""
        end = len(sequence.to_prefill)
        if sequence.request.prompt_id:
            sequence.stops.add(end)
        if self._limits.prefix_cache_bytes:
            boundaries = sorted(p for p in sequence.request.boundaries if p < end)
            sequence.stops.update(boundaries[:1], boundaries[-2:], [end])
            if branch >= sequence.computed + WORTH_SHARING_TOKENS:
                sequence.stops.add(branch)

    def _plan_snapshots(self, restores: tuple[Restore, ...]) -> tuple[KeepSnapshot, ...]:
        ends = {r.sequence: r.kv_chunk.end for r in restores if r.kv_chunk.has_snapshot}
        places = {s: ends[s.id] for s in self.prefilling if s.id in ends}
        places |= {s: s.computed + n for s, n in self._chunk.items() if s.computed + n in s.stops}
        planned = []
        for sequence, place in places.items():
            if self._capabilities.cost.snapshot_bytes(place) <= self._room():
                sequence.snapshots[place] = state = self.index.new_state()
                planned.append(KeepSnapshot(state, sequence.id))
        return tuple(planned)

    def _prefill(self, sequence: Sequence, count: int) -> Prefill:
        start, request = sequence.computed, sequence.request
        tokens = tuple(sequence.to_prefill[start : start + count].tolist())
        scored = request.prompt[start + 1 : start + 1 + count] * sequence.owes_prompt_logprobs
        return Prefill(
            sequence.id, tokens, scored, request.prompt_logprobs or 0, start, request.images
        )

    # What spares a pass: states from outside, and drafts.

    def _plan_restores(self) -> tuple[Restore, ...]:
        """A sequence whose supply has ended computes the rest, from its last whole state."""
        planned = []
        for sequence in self.prefilling:
            if (supply := sequence.supply) is None or supply.place is None:
                continue
            if supply.arrived:
                kv_chunk = supply.arrived.pop(0)
                settles = self._capabilities.rewindable or kv_chunk.has_snapshot
                planned.append(Restore(sequence.id, kv_chunk, supply.place, settles))
                supply.place = kv_chunk.end
            elif supply.has_ended or supply.place == supply.length:
                self._admit(sequence)
        return tuple(planned)

    def _with_drafts(self, step: SchedulerOutput, speculator: Speculator) -> SchedulerOutput:
        most = PADDED_DRAFT_TOKENS if self._capabilities.decoding == "padded" else sys.maxsize
        drafts = speculator.plan(
            {s: min(self._longest(s), most) - s.length - 1 for s in self.running}
        )
        if not drafts:
            return step
        if step.joins or speculator.needs_plain_pass:
            return replace(step, eager=True)
        if any(sequence.computed == sequence.length for sequence in self.running):
            return replace(step, eager=True, only_collects=not (step.prefills or step.look))
        return replace(step, eager=True, drafts=drafts)

    # What a step gave.

    def _note_speeds(self, result: ModelRunnerOutput) -> None:
        if self._speculator:
            self._speculator.record(self._step, result)
        if result.failed:
            return
        if self._chunk:
            tokens, context = sum(self._chunk.values()), max(s.computed for s in self._chunk)
            self._sizer.record(tokens, context, result.prefill_s)
            unfinished = any(s.remaining > count for s, count in self._chunk.items())
            self._decode_owed_s = DECODE_SHARE * result.prefill_s * unfinished
        if self._step.look:
            self._decode_owed_s = DECODE_SHARE * result.prefill_s
        if result.tokens:
            self._decode_owed_s -= result.decode_s
            if not (self._step.drafts or self._step.only_collects):
                self.speed.record(result.decode_s)

    def _advance_prefill(self, sequence: Sequence, result: ModelRunnerOutput) -> None:
        sequence.computed += self._chunk.get(sequence, 0)
        sequence.prompt_logprobs += result.prompt_logprobs.get(sequence.id, ())
        if sequence.remaining:
            return
        if sequence.owes_prompt_logprobs:
            sequence.send(EngineOutput(prompt_logprobs=tuple(sequence.prompt_logprobs)))
            sequence.owes_prompt_logprobs, sequence.prompt_logprobs = False, []
        if len(sequence.output) >= sequence.request.max_tokens:
            sequence.over = True
            sequence.send(EngineOutput(finish="length"))
        else:
            self.prefilling.remove(sequence)
            self.running.append(sequence)

    def _deliver(self, sequence: Sequence, decoded: Decoded, verdict: DraftVerification) -> None:
        if decoded.error:
            sequence.over = True
            sequence.send(for_client(decoded.error, self._node))
            return
        sequence.output.append(decoded.token)
        sequence.probation = max(0, sequence.probation - 1)
        finish: FinishReason | None = None
        if decoded.token in sequence.request.stop_token_ids:
            finish = "stop"
        elif sequence.length >= self._longest(sequence):
            finish = "length"
        if finish:
            sequence.over = True
        sequence.send(
            EngineOutput(
                (decoded.token,),
                decoded.logprobs,
                finish=finish,
                drafted=verdict.drafted,
                accepted=verdict.accepted,
            )
        )

    def _recover(self, sequence: Sequence, error: Exception) -> None:
        """After a failed pass, end the sequence that was on probation, and retry the others."""
        self._remove(sequence)
        self._drop_snapshots([sequence])
        if sequence.probation:
            sequence.send(for_client(error, self._node))
        elif not sequence.over:
            # A piece that does not fit says nothing against the request.
            sequence.probation = PROBATION_TOKENS * (not sequence.is_restoring)
            sequence.start_over()
            self.waiting.append(sequence)
