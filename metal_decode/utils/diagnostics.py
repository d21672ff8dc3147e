"""A run's warnings, kernel checks and step timings. Records save these as is, so never rename or remove a field."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    code: str
    message: str


@dataclass(frozen=True)
class Check:
    name: str
    error: float | None  # None if a value was not finite.
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class Step:
    build_ns: int
    submit_ns: int
    wait_ns: int
    host_cpu_ns: int
    kernel_ns: int | None = None

    @property
    def total_ns(self) -> int:
        return self.build_ns + self.submit_ns + self.wait_ns
