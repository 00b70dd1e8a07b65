"""A subset's members: the drawable items whose view is whole, in the order of their arrival.

An item's *place* counts the arrivals before it. Writes only add to the table's log, and a subset follows that log when
it is next drawn from. Each entry makes it look at some items again, as they are by then.
"""

from replay_core.engine.index.keys import count_steps, find, serial_at, slot_after
from replay_core.engine.index.state import (
    ARRIVED,
    DRAWABLE,
    FREE,
    GREW,
    PRIORITIZED,
    STAGED,
    LogEntry,
    SelectorState,
    TableState,
    item_at,
)
from replay_core.engine.index.sum_tree import set_weight, weight_of
from replay_core.engine.steps.streams import (
    POSITION_MASK,
    StepsState,
    Stream,
    count_older,
    episode_end,
    episode_start,
    keep_serials,
    last_observed,
    oldest_step,
    position_of,
    starts_episode,
)
from replay_core.engine.subsets.ranked_bits import RankedBits, has_place, set_place
from replay_core.jit import Array, Int32, ReadOnly, Record, helper, inlined, kernel


class Subset(Record):
    """The items that one kind of draw may give, in order of arrival."""

    table: TableState
    steps: StepsState  # if it `needs_whole`
    seen: int  # the entries of the log that it has followed

    needs_whole: bool
    # As in `Extent`.
    before: int
    after: int
    across_episodes: bool
    may_end_early: bool
    shows_last: bool

    drawable: RankedBits
    members: RankedBits  # the same record, unless it `needs_whole`
    sampler: SelectorState  # if it is weighted, its tree has the weights of the members

    most_places: int
    next_place: int
    first_serial: int  # of a step at place 0
    evicted: int  # the places of steps that are gone
    slots: Array[Int32]  # of linked items, by place. Place 0 stays empty.
    places: Array[Int32]  # by slot

    # The sampler of the next draw, which `choosing.prepare` sets.
    newest: int  # 0 for all
    half_life: float  # 0 for none
    is_ordered: bool
    is_reversed: bool
    first: int  # the rank of the oldest member that it can choose
    count: int  # of those that it can
    mass: float  # their total weight; 0 if all have the same chance

    # The weights by age, if it `needs_whole`. Words count back from `top_word`, and ages from its upper end.
    rate: float  # the logarithm of a weight's fall with each item of age
    falls: Array[float]  # by age, up to 64
    word_weights: Array[float]  # for each word of `members`; 0 once the word has changed
    top_word: int
    top_age: int
    words: int
    scales: Array[float]  # by word: the fall from `top_word` to it
    sums: Array[float]  # by word: the weight of all before it, and then of all


@inlined
def place_of(subset: Subset, slot: int) -> int:
    if subset.table.holds_steps:
        return serial_at(subset.table, slot) - subset.first_serial
    return subset.places[slot]


@inlined
def slot_at(subset: Subset, place: int) -> int:
    if subset.table.holds_steps:
        return slot_after(subset.table, place - subset.evicted)
    return subset.slots[place]


@inlined
def _is_whole(subset: Subset, slot: int) -> bool:
    item = subset.table.steps[slot]
    stream = subset.steps.streams[item.stream]
    position = position_of(stream, item)
    if subset.across_episodes:
        return position - subset.before >= oldest_step(stream) and position + subset.after <= stream.newest
    if subset.before and position - subset.before < max(episode_start(stream, position), stream.oldest):
        return False
    end = episode_end(stream, position, position + subset.after)
    if subset.shows_last:
        end = last_observed(subset.steps, stream, end)
    return end == position + subset.after or (subset.may_end_early and (end < stream.newest or not stream.is_running))


@inlined
def _set(subset: Subset, place: int, is_drawable: bool, is_member: bool) -> None:
    set_place(subset.drawable, place, is_drawable)
    if subset.needs_whole:
        set_place(subset.members, place, is_member)
        subset.word_weights[place >> 6] = 0.0


@helper
def _weigh(subset: Subset, slot: int) -> None:
    own = subset.table.sampler
    tree = subset.sampler.tree
    item = item_at(subset.table, slot)
    weight = 0.0
    if item.stage == DRAWABLE and has_place(subset.members, place_of(subset, slot)):
        is_known = own.is_weighted and own.tree.exponent == tree.exponent
        weight = own.tree.nodes[slot] if is_known else weight_of(tree, item.priority)
    set_weight(tree, slot, weight)


@helper
def _look_at_slot(subset: Subset, slot: int) -> None:
    stage = item_at(subset.table, slot).stage
    if stage != FREE or not subset.table.holds_steps:  # an evicted step's slot no longer tells its place
        is_member = stage == DRAWABLE and (not subset.needs_whole or _is_whole(subset, slot))
        _set(subset, place_of(subset, slot), stage == DRAWABLE, is_member)
    if subset.sampler.is_weighted:
        _weigh(subset, slot)


@helper
def _look_at_steps(subset: Subset, stream: Stream, start: int, end: int) -> None:
    for position in range(max(start, stream.oldest), min(end, stream.newest)):
        if not starts_episode(stream, position + 1):
            _look_at_slot(subset, slot_after(subset.table, count_older(subset.table, stream, position)))


@helper
def _follow_stream(subset: Subset, entry: LogEntry) -> None:
    """Look at the steps whose view reaches the row that came or went. A change of episode adds a row of its own."""
    stream = subset.steps.streams[entry.number]
    row = stream.newest - ((stream.newest - entry.position) & POSITION_MASK)
    if entry.kind != GREW:
        if subset.before:
            _look_at_steps(subset, stream, row + subset.before - 1, row + subset.before + 1)
        return
    start = row - subset.after - int(subset.across_episodes)
    end = row - subset.after + 1
    if subset.may_end_early and row >= stream.oldest:
        has_ended = not stream.is_running if row == stream.newest else starts_episode(stream, row + 1)
        if has_ended:
            start = max(start, episode_start(stream, row))
            end = row
    _look_at_steps(subset, stream, start, end)


@inlined
def _give_place(subset: Subset, slot: int) -> None:
    """Give the next place to a linked item that has just arrived. The slot's last item may still hold its own."""
    _set(subset, subset.places[slot], False, False)
    subset.places[slot] = subset.next_place
    subset.slots[subset.next_place] = slot
    subset.next_place += 1


@helper
def catch_up(subset: Subset) -> bool:
    """Follow the log. Returns False if the subset must be made anew, since it lacks entries or places."""
    table = subset.table
    if table.logged - subset.seen > len(table.log):
        return False
    if table.holds_steps:
        if table.next_serial - subset.first_serial > subset.most_places:
            return False
        while subset.evicted < table.oldest_serial - subset.first_serial:
            _set(subset, subset.evicted, False, False)
            subset.evicted += 1
    while subset.seen < table.logged:
        entry = table.log[subset.seen & (len(table.log) - 1)]
        if entry.kind == PRIORITIZED:
            if subset.sampler.is_weighted:
                _weigh(subset, entry.number)
        elif entry.kind == STAGED:
            _look_at_slot(subset, entry.number)
        elif entry.kind == ARRIVED:
            if subset.next_place == subset.most_places:
                return False
            _give_place(subset, entry.number)
        elif subset.needs_whole:
            _follow_stream(subset, entry)
        subset.seen += 1
    return True


@kernel
def fill(subset: Subset) -> bool:
    """Look at every item. Linked ones are listed in `slots`, oldest first. Returns False if memory ran out."""
    table = subset.table
    if subset.needs_whole and not subset.steps.keeps_serials and not keep_serials(subset.steps):
        return False
    subset.seen = table.logged
    subset.first_serial = table.oldest_serial
    if table.holds_steps:
        for older in range(count_steps(table)):
            _look_at_slot(subset, slot_after(table, older))
        return True
    for place in range(1, subset.next_place):
        subset.places[subset.slots[place]] = place
        _look_at_slot(subset, subset.slots[place])
    return True


@helper
def _may_have_moved(subset: Subset, slot: int, elapsed: int) -> bool:
    """Whether a step may have joined or left the subset. No stream gains more rows than versions have `elapsed`."""
    item = subset.table.steps[slot]
    stream = subset.steps.streams[item.stream]
    position = position_of(stream, item)
    may_have_left = subset.before > 0 and position - subset.before <= stream.oldest
    return may_have_left or position + subset.after + elapsed > stream.newest


@helper
def drop_unsettled(subset: Subset, elapsed: int, drawn: ReadOnly[Int32], held: Array[int]) -> None:
    """Give up each row's candidate if it, or the row's fresh draw, may have joined or left the subset."""
    for row in range(min(len(held), len(drawn))):
        slot = find(subset.table, held[row])
        if slot and (_may_have_moved(subset, slot, elapsed) or _may_have_moved(subset, drawn[row], elapsed)):
            held[row] = 0
