"""The rows of the table."""

import json
import statistics
from dataclasses import dataclass

HEADER = ("Work", "tdserve", "Compared with", "", "tdserve is", "Target")


class Figure(float):
    """A measurement. Its spread is half the interquartile range of its samples, divided by it."""

    def __new__(cls, value, spread=None):
        figure = super().__new__(cls, value)
        figure.spread = spread
        return figure

    @classmethod
    def median_of(cls, samples):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (high - low) / 2 / median)


@dataclass
class Row:
    work: str
    ours: Figure
    peer: str
    theirs: Figure
    at_most: float | None = None  # The target for ours / theirs.
    unit: str = "ms"

    @classmethod
    def from_json(cls, text):
        fields = json.loads(text)
        return cls(**fields | {side: Figure(*fields[side]) for side in ("ours", "theirs")})

    def to_json(self):
        sides = {"ours": self.ours, "theirs": self.theirs}
        return json.dumps(vars(self) | {side: [own, own.spread] for side, own in sides.items()})

    @property
    def ratio(self):
        return self.ours / self.theirs

    @property
    def missed(self):
        return self.at_most is not None and self.ratio > self.at_most

    def cells(self):
        def amount(value):
            number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            spread = "" if value.spread is None else f" ±{value.spread:.0%}"
            return f"{number} {self.unit}{spread}"

        def relative(ratio):
            return (
                f"{1 / ratio:.3g}\N{MULTIPLICATION SIGN} faster"
                if faster
                else f"{ratio:.2f}\N{MULTIPLICATION SIGN}"
            )

        faster = (self.at_most or 1) < 1
        target = "" if self.at_most is None else relative(self.at_most)
        target += ": **missed**" if self.missed else ""
        return (
            self.work,
            amount(self.ours),
            self.peer,
            amount(self.theirs),
            relative(self.ratio),
            target,
        )


def line(cells):
    return "{:<64} {:>15}  {:<26} {:>15} {:>13}  {}".format(*cells).replace("**", "")
