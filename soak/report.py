"""What a soak did, and what it found."""

from collections import Counter

#: Of each kind of fault, so many are printed.
SHOWN = 5


class Report:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        #: Finished epochs, by trainer and job.
        self.epochs: Counter[tuple[str, str]] = Counter()
        self.faults: Counter[str] = Counter()
        self.resources: list[str] = []

    def fault(self, kind: str, detail: str) -> None:
        """Print it at once, since the end may be half an hour away."""
        self.faults[kind] += 1
        if self.faults[kind] <= SHOWN:
            print(f"FAULT ({kind}) {detail}", flush=True)

    def __str__(self) -> str:
        counts = [f"{count:>12,} {name}" for name, count in sorted(self.counts.items())]
        faults = ", ".join(f"{kind} ({count})" for kind, count in sorted(self.faults.items()))
        verdict = f"FAILED: {faults}" if faults else "PASSED"
        return "\n".join([*counts, "", *self.resources, "", verdict])
