"""Rewrites docs/axera.md from the chips' descriptions, limits and import rules."""

from pathlib import Path

from qforge.targets.axera.manual import manual

if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "axera.md").write_text(manual(), encoding="utf-8")
