"""Tests of a queue's rows."""

from collections.abc import Iterable
from typing import Any, NoReturn

from tdserve._codec._inputs import NestedKey, key_message, key_of, plain
from tdserve._proto import queue as pb

_Test = pb.Condition
_SIGNS = {
    _Test.TEST_LESS: "<",
    _Test.TEST_LESS_OR_EQUAL: "<=",
    _Test.TEST_GREATER: ">",
    _Test.TEST_GREATER_OR_EQUAL: ">=",
    _Test.TEST_ALL: "&",
    _Test.TEST_ANY: "|",
}


class Condition:
    """A test of a queue's rows, made with `col` or `has`, and combined with `&`, `|` and `~`.

    As in SQL, a comparison with a column that a row does not have yet is neither true nor false, so
    the row meets neither it nor its negation.

    Example:
        >>> (tdserve.col("policy") >= 3) & ~tdserve.has("reward")
        ((col('policy') >= 3) & ~has('reward'))
    """

    def __init__(self, message: pb.Condition) -> None:
        self._message = message

    def __and__(self, other: "Condition") -> "Condition":
        return self._join(_Test.TEST_ALL, other)

    def __or__(self, other: "Condition") -> "Condition":
        return self._join(_Test.TEST_ANY, other)

    def __invert__(self) -> "Condition":
        return Condition(pb.Condition(test=_Test.TEST_NOT, operands=[self._message]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a condition is tested on the server; combine conditions with &, | and ~, as in "
            "(col('x') > 0) & (col('x') < 9), and not with and, or, not, in or a < b < c"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._message.SerializeToString(),)

    def __repr__(self) -> str:
        return _text_of(self._message)

    def _join(self, test: "pb.Condition.Test", other: "Condition") -> "Condition":
        """Makes one level of a chain, since protobuf parses only so many."""
        joined = pb.Condition(test=test)
        for part in (self._message, message_of(other)):
            joined.operands.extend(part.operands if part.test == test else [part])
        return Condition(joined)


class Column:
    """A column with one number or string in each row, from `col`. Comparing it gives a Condition.

    Example:
        >>> tdserve.col(("meta", "split")) != "test"
        ~col(('meta', 'split')).isin(['test'])
    """

    def __init__(self, key: NestedKey) -> None:
        self._key = key_of(key_message(key).parts)

    def isin(self, values: Iterable[Any]) -> Condition:
        """Returns the condition that the column's value is one of `values`.

        Example:
            >>> tdserve.col("prompt").isin(torch.tensor([3, 5]))
            col('prompt').isin([3, 5])
        """
        if isinstance(values, (str, bytes)):
            raise TypeError(f"isin needs a list of values, got {values!r}")
        return self._test(
            _Test.TEST_IS_IN, values.tolist() if hasattr(values, "tolist") else values
        )

    def __eq__(self, value: object) -> Condition:  # type: ignore[override]
        return self.isin([value])

    def __ne__(self, value: object) -> Condition:  # type: ignore[override]
        return ~self.isin([value])

    def __lt__(self, value: Any) -> Condition:
        return self._test(_Test.TEST_LESS, [value])

    def __le__(self, value: Any) -> Condition:
        return self._test(_Test.TEST_LESS_OR_EQUAL, [value])

    def __gt__(self, value: Any) -> Condition:
        return self._test(_Test.TEST_GREATER, [value])

    def __ge__(self, value: Any) -> Condition:
        return self._test(_Test.TEST_GREATER_OR_EQUAL, [value])

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the comparison to this.

    def __repr__(self) -> str:
        return f"col({self._key!r})"

    def _test(self, test: "pb.Condition.Test", values: Iterable[Any]) -> Condition:
        literals = map(self._literal, values)
        return Condition(pb.Condition(test=test, key=key_message(self._key), values=literals))

    def _literal(self, value: Any) -> pb.Condition.Literal:
        try:
            value = plain(value)
            if isinstance(value, str):
                return pb.Condition.Literal(text=value)
            if isinstance(value, float):
                return pb.Condition.Literal(number=value)
            if isinstance(value, int):
                return pb.Condition.Literal(integer=int(value))
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"{self!r} cannot be compared with {value!r}: {error}") from None
        raise TypeError(f"{self!r} can be compared with a number or a string, got {value!r}")


def col(key: NestedKey) -> Column:
    """Names a column of a queue, to be compared with a value.

    Example:
        >>> queue = client.queue("rollouts", key="uid")
        >>> rows = queue.append({"uid": ["a", "b"], "policy": [1, 5]})
        >>> queue.where(tdserve.col("policy") >= 3)["uid"]
        ['b']
    """
    return Column(key)


def has(key: NestedKey) -> Condition:
    """Returns the condition that a row has this column, or any under it.

    Example:
        >>> queue = client.queue("rollouts", key="uid")
        >>> rows = queue.append({"uid": ["a", "b"]})
        >>> updated = queue.update(["a"], {"reward": [1.0]})
        >>> queue.where(~tdserve.has("reward"))["uid"]
        ['b']
    """
    return Condition(pb.Condition(test=_Test.TEST_HAS, key=key_message(key)))


def message_of(condition: object) -> pb.Condition:
    if not isinstance(condition, Condition):
        raise TypeError(f"expected a condition, such as (col('policy') >= 3), got {condition!r}")
    return condition._message


def _restore(message: bytes) -> Condition:
    return Condition(pb.Condition.FromString(message))


def _text_of(message: pb.Condition) -> str:
    operands = [_text_of(operand) for operand in message.operands]
    if message.test == _Test.TEST_NOT:
        return f"~{operands[0]}"
    if operands:
        return f"({f' {_SIGNS[message.test]} '.join(operands)})"
    key = key_of(message.key.parts)
    if message.test == _Test.TEST_HAS:
        return f"has({key!r})"
    values = [literal.ListFields()[0][1] for literal in message.values]
    if message.test == _Test.TEST_IS_IN:
        return f"col({key!r}).isin({values!r})"
    return f"(col({key!r}) {_SIGNS[message.test]} {values[0]!r})"
