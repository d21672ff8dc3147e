"""Labels that tell a record's arms apart."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from metal_decode.results.record import Arm

# Settings that may differ between arms with the same label, mode and width. None means the arm has no such setting.
_FACETS: tuple[Callable[[Arm], str | None], ...] = (
    lambda arm: f"-t {arm.threads}" if arm.threads else "",
    lambda arm: f"-n {arm.n_gen}" if arm.n_gen else None,
    lambda arm: f"-p {arm.n_prompt}" if arm.n_prompt else "",
    lambda arm: f"{arm.cache_type} cache",
    lambda arm: arm.kernels,
    lambda arm: " ".join(arm.detail.split()[:2]) if arm.detail.startswith("-ngl") else None,
    lambda arm: "partly on the CPU" if arm.partly_on_cpu else "",
    lambda arm: " ".join(arm.other_settings),
    lambda arm: f"on {arm.other_host}" if arm.other_host else "",
    lambda arm: f"of {arm.other_file.partition(', with')[0]}" if arm.other_file else "",
)


def disambiguate(arms: Sequence[Arm]) -> Iterator[Arm]:
    """Append to each label the settings in which its arms differ. Number the arms that still share a title."""
    values: dict[tuple[str, int], set[str | None]] = {}
    for arm in arms:
        for index, facet in enumerate(_FACETS):
            values.setdefault((arm.series, index), set()).add(facet(arm))
    seen: Counter[str] = Counter()
    for arm in arms:
        name = arm.label or arm.engine
        suffixes = [facet(arm) for index, facet in enumerate(_FACETS) if len(values[arm.series, index] - {None}) > 1]
        if any(suffixes):
            arm = replace(arm, label=" ".join(filter(None, [name, *suffixes])))
        seen[arm.title] += 1
        yield arm if seen[arm.title] == 1 else replace(arm, label=f"{arm.label or name} #{seen[arm.title]}")
