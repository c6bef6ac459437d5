"""CPU time to trace and factor a decoder, and to learn its sizing."""

from functools import partial

from benchmarks.timing import host_seconds
from planner.frontend.models import load
from strategy.sizing import sizing_of


def main() -> None:
    print("| model | ops | trace | trace and sizing |")
    for name, seq in (("gpt2", 1024), ("llama-3-8b", 8192), ("llama-3-405b", 8192)):
        traced = partial(load, name, batch=512, seq=seq)
        times = host_seconds(traced), host_seconds(lambda traced=traced: sizing_of(traced()))
        print(f"| {name} | {len(traced().nodes):,} | {times[0] * 1e3:.0f} ms | {times[1] * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
