"""Times every feature through Python, HTTP and the command line, to find the slowest and any that outgrows its job.

    pip install . && python -m benches.sweep [--shrink N] [WORD...]

It runs the `tapebus` on the PATH: prefer cargo's, since pip's starts Python each time. The `real` payloads need
TAPEBUS_CORPORA, and buses go under TMPDIR.

Each row runs at a usual count and at ten times it, each time on a new bus, and shows the figures of the larger run.
The last column is the time of one operation there over that in the smaller run: well above 1, the feature grows faster
than its job, and well below, a fixed cost hides it. `benches/features` does the same for Rust and WebSocket.
"""
