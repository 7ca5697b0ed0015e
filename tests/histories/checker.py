"""Decides whether calls that overlapped can be put in an order that a sequential model explains.

It is the just-in-time search of Lowe's "Testing for linearizability" (2017): go through the history
in time, and keep every state that the model could be in. So its cost follows the number of calls
that overlap, and not the length of the history.
"""

from collections.abc import Callable
from dataclasses import dataclass

UNKNOWN = "unknown"  # The result of a call that may or may not have applied.


@dataclass(eq=False)
class Call:
    name: str  # Calls on different names are checked apart.
    # Maps a state, the argument and the result to the next state, or to None if they do not fit.
    step: Callable
    argument: object
    start: float
    end: float = float("inf")  # For an unknown result, when it could no longer apply.
    result: object = UNKNOWN

    def __str__(self):
        return f"{self.name}: {self.step.__qualname__}({self.argument}) gave {self.result}"


def find_violation(calls, initial_state):
    """Returns a description of the first call that no order explains, or None."""
    events = [(call.start, False, call) for call in calls] + [(c.end, True, c) for c in calls]
    under_way = set()
    worlds = {(initial_state, frozenset())}  # Each state, with the calls under way that it has.
    for _, has_ended, call in sorted(events, key=lambda event: event[:2]):
        if not has_ended:
            under_way.add(call)
            continue
        reachable = _reachable(worlds, under_way, call)
        under_way.remove(call)
        explained = {
            (state, applied - {call})
            for state, applied in reachable
            if call in applied or call.result is UNKNOWN
        }
        if not explained:
            states = [state for state, _ in worlds][:3]
            return f"{call}\nin states such as {states}\nbeside {[*map(str, under_way)]}"
        worlds = explained
    return None


def _reachable(worlds, under_way, last):
    """Applies calls in every order, but none after `last`: those can still be applied later."""
    reached, unexplored = set(worlds), list(worlds)
    while unexplored:
        state, applied = unexplored.pop()
        for call in () if last in applied else under_way - applied:
            following = call.step(state, call.argument, call.result)
            if following is not None and (world := (following, applied | {call})) not in reached:
                reached.add(world)
                unexplored.append(world)
    return reached
