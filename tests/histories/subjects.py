"""Each kind of name: the calls that clients make on it, and beside them its sequential model.

Every write carries a number that no other has, and its rows are a function of that. So a row that
is lost, doubled or torn cannot pass for another.
"""

import contextlib

import torch

import tdserve
from tests.histories.checker import UNKNOWN

TORN = "torn"


def batch(number):
    """Three rows. One batch in 50 is large enough for several frames of the log."""
    padding = torch.full([200_000 if number % 50 == 0 else 1], number)
    parts = [padding, padding[:1], padding[:2]]
    return {"number": torch.full([3], number), "text": [str(number)] * 3, "padding": parts}


def numbers_in(td):
    numbers = tuple(td["number"].tolist()[::3])
    texts = [str(number) for number in numbers for _ in range(3)]
    padding = [str(row.max().item()) for row in td["padding"].unbind() if row.min() == row.max()]
    is_whole = [*map(str, td["number"].tolist())] == td["text"] == padding == texts
    return numbers if is_whole else TORN


def fits(result, expected):
    return result is UNKNOWN or result == expected


def follows(version, last):
    return version is UNKNOWN or version > last


class Register:
    """A name that is put, put on condition, deleted and fetched. Its state is () or (number,)."""

    initial_state = ()

    @staticmethod
    def create(_client, _name):
        pass

    @staticmethod
    def put(_state, number, _result):
        return (number,)

    @staticmethod
    def replace(state, numbers, has_applied):
        old, new = numbers
        if not fits(has_applied, state == old):
            return None
        return (new,) if state == old else state

    @staticmethod
    def delete(state, _argument, was_there):
        return () if fits(was_there, state != ()) else None

    @staticmethod
    def fetch(state, _argument, numbers):
        return state if fits(numbers, state) else None

    @classmethod
    def act(cls, actor, name):
        client, number, choice = actor.client, actor.new_number(), actor.random.random()
        seen = {"version": 0}

        def fetch():
            try:
                pinned = client[name].snapshot()
            except tdserve.NameNotFoundError:
                return ()
            try:
                seen["version"] = pinned.version
                return numbers_in(pinned.fetch())
            except tdserve.NameNotFoundError:
                raise tdserve.UnavailableError("the snapshot has gone with its server") from None

        def put(**options):
            with contextlib.suppress(tdserve.VersionConflictError):
                return bool(client.put(name, batch(number), batch_size=[3], **options).name)
            return False

        def delete():
            with contextlib.suppress(tdserve.NameNotFoundError):
                return client.delete(name) is None
            return False

        if choice < 0.2:
            actor.call(name, cls.put, number, put)
        elif choice < 0.3:
            actor.call(name, cls.delete, None, delete)
        else:
            old = actor.call(name, cls.fetch, None, fetch)
            actor.call(
                name, cls.replace, (old, number), lambda: put(expected_version=seen["version"])
            )


class Rows:
    """A bounded name that is appended to and taken from. Its state is its version and numbers."""

    initial_state = (0, ())
    MAX_BATCHES = 8
    APPEND_SHARE = 0.5
    batch = staticmethod(batch)
    numbers_in = staticmethod(numbers_in)

    @classmethod
    def create(cls, client, name):
        client.append(name, cls.batch(1), max_rows=3 * cls.MAX_BATCHES)
        client[name].take(3)

    @classmethod
    def append(cls, state, number, result):
        numbers = (*state[1], number)[-cls.MAX_BATCHES :]
        version, row_count = (state[0] + 1, UNKNOWN) if result is UNKNOWN else result
        is_right = follows(version, state[0]) and fits(row_count, 3 * len(numbers))
        return (version, numbers) if is_right else None

    @staticmethod
    def take(state, _argument, numbers):
        return (state[0], state[1][1:]) if state[1] and fits(numbers, state[1][:1]) else None

    @staticmethod
    def fetch(state, _argument, numbers):
        return state if fits(numbers, state[1]) else None

    @classmethod
    def act(cls, actor, name):
        client, number, choice = actor.client, actor.new_number(), actor.random.random()

        def append():
            done = client.append(name, cls.batch(number))
            return done.version, done.row_count

        def take():
            taken = client[name].take(3, save_as=actor.own_name, timeout=0.01)
            return cls.numbers_in(taken.fetch())

        if choice < cls.APPEND_SHARE:
            actor.call(name, cls.append, number, append)
        elif choice < (1 + cls.APPEND_SHARE) / 2:
            actor.call(name, cls.take, None, take)
        else:
            actor.call(name, cls.fetch, None, lambda: cls.numbers_in(client[name].fetch()))


class DenseRows(Rows):
    """Likewise, with bursts of the appends that a start redoes together."""

    APPEND_SHARE = 0.7

    @staticmethod
    def batch(number):
        return {"number": torch.full([3], number), ("next", "obs"): torch.full([3, 5], -number)}

    @staticmethod
    def numbers_in(td):
        numbers = td["number"][::3]
        each = numbers.repeat_interleave(3)
        is_whole = td["number"].equal(each) and bool((td["next", "obs"] == -each[:, None]).all())
        return tuple(numbers.tolist()) if is_whole else TORN

    @classmethod
    def act(cls, actor, name):
        for _ in range(4):
            super().act(actor, name)


class Queue:
    """A queue with one consumer. Its state is the keys that have not been acknowledged."""

    initial_state = frozenset()

    @staticmethod
    def create(client, name):
        client.queue(name, key="number", max_deliveries=1 << 30).append({"number": [0]})
        client.queue(name).delete([0])

    @staticmethod
    def append(state, key, row_count):
        return state | {key} if fits(row_count, len(state) + 1) else None

    @staticmethod
    def take(state, _argument, key):
        return state if key is UNKNOWN or key in state else None

    @staticmethod
    def acknowledge(state, key, _result):
        return state - {key} if key in state else None

    @staticmethod
    def count(state, _argument, row_count):
        return state if fits(row_count, len(state)) else None

    @classmethod
    def act(cls, actor, name):
        queue, number, choice = actor.client.queue(name), actor.new_number(), actor.random.random()
        taken = []

        def take():
            taken.append(queue.take(1, lease=1, timeout=0))
            return taken[0]["number"].item()

        if choice < 0.35:
            actor.call(name, cls.append, number, lambda: queue.append({"number": [number]}))
        elif choice < 0.8:
            key = actor.call(name, cls.take, None, take)
            actor.call(name, cls.acknowledge, key, taken[0].ack)
        else:
            actor.call(name, cls.count, None, lambda: queue.counts().rows)


class Replay:
    """A replay buffer. Its state is the count of appends, and each row's number and priority."""

    initial_state = (0, ())
    MAX_ROWS = 4

    @classmethod
    def create(cls, client, name):
        client.replay(name, max_rows=cls.MAX_ROWS)

    @classmethod
    def append(cls, state, number, _result):
        return state[0] + 1, (*state[1], (number, 1))[-cls.MAX_ROWS :]

    @staticmethod
    def prioritise(state, number, skipped_count):
        rows = tuple((own, number if own == number else priority) for own, priority in state[1])
        return (state[0], rows) if fits(skipped_count, int(rows == state[1])) else None

    @staticmethod
    def count(state, _argument, counts):
        highest = max((priority for _, priority in state[1]), default=0)
        return state if fits(counts, (state[0], highest)) else None

    @classmethod
    def act(cls, actor, name):
        replay, number = actor.client.replay(name), actor.new_number()

        def count():
            counts = replay.counts()
            return counts.inserted, counts.max_priority

        row = {"number": [number]}
        ids = actor.call(name, cls.append, number, lambda: replay.append(row, priorities=1).ids)
        actor.call(
            name,
            cls.prioritise,
            number,
            lambda: replay.update_priorities(list(ids), [number]).skipped_count,
        )
        actor.call(name, cls.count, None, count)


SUBJECTS = {
    "a": Register,
    "b": Register,
    "rows": Rows,
    "dense": DenseRows,
    "queue": Queue,
    "replay": Replay,
}
