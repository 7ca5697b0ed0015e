"""The rows of the table."""

from dataclasses import dataclass

HEADER = ("Work", "tdserve", "Compared with", "", "tdserve is", "Target")


@dataclass
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    at_most: float | None = None  # The target for ours / theirs.
    unit: str = "ms"

    @property
    def ratio(self):
        return self.ours / self.theirs

    @property
    def missed(self):
        return self.at_most is not None and self.ratio > self.at_most

    def cells(self):
        def amount(value):
            return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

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
    return "{:<60} {:>10}  {:<26} {:>10} {:>13}  {}".format(*cells).replace("**", "")
