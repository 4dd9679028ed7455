"""The peak memory that a call adds, at one length and at ten times that length. Prints Markdown.

It uses only what every release has, so it can also be run by itself against an older refzoo.
"""

import tempfile

from memory import measure

CALLS = (
    ("logits", 1600, "`logits` of {} tokens"),
    ("question", 25, "A question with {} options"),
    ("golden", 300, "A golden of `lm_head`, {} tokens"),
)


def length():
    print("\n| Ten times the length, on a tiny model | Peak memory added | Ratio |\n|---|---|---|")
    for job, size, title in CALLS:
        with tempfile.TemporaryDirectory() as scratch:
            short = measure(job, size, scratch)[0]["bytes"]
            long = measure(job, 10 * size, scratch)[0]["bytes"]
        work = title.format(f"{size:,} to {10 * size:,}")
        print(f"| {work} | {short / 1e6:,.0f} MB, then {long / 1e6:,.0f} MB | {long / short:.1f} times |", flush=True)


if __name__ == "__main__":
    length()
