"""Draws the benchmark's CPU figures as an SVG bar chart."""

from math import log10

from .contenders import OURS, RUST, STOCK

_COLOURS = {OURS: "#0072b2", RUST: "#e69f00", STOCK: "#999999"}
_LEFT, _DECADE, _BAR, _TOP = 140, 125, 15, 56
_TICKS = (0.1, 1, 10, 100, 1000)


def _width(ms: float) -> int:
    return max(1, round(_DECADE * log10(ms / 0.05)))


def chart(workloads: dict[str, dict]) -> str:
    bottom = _TOP + len(workloads) * _BAR * 4 - _BAR
    parts = ['<text x="10" y="20">Server CPU a request, ms (log scale; lower is better)</text>']
    for index, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + index * 160
        parts.append(f'<rect x="{x}" y="32" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 18}" y="43">{name}</text>')
    for tick in _TICKS:
        x = _LEFT + _width(tick)
        parts.append(f'<path d="M{x} {_TOP}V{bottom + 4}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick}</text>')
    for row, (workload, servers) in enumerate(workloads.items()):
        y = _TOP + row * _BAR * 4
        parts.append(f'<text x="10" y="{y + 26}">{workload}</text>')
        for name, colour in _COLOURS.items():
            if name not in servers:
                continue
            ms = servers[name]["cpu_ms"]
            size = f'width="{_width(ms)}" height="{_BAR - 2}"'
            parts.append(f'<rect x="{_LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + _width(ms) + 4}" y="{y + 11}">{ms:.3g}</text>')
            y += _BAR
    frame = f'viewBox="0 0 740 {bottom + 28}" font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
