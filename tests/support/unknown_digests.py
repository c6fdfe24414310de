"""Makes a sidecar take all the code that it follows for changed, as on a release far ahead.

The sidecar loads this file as a tool parser plugin, before it builds anything.
"""

FLAGS = ("--tool-parser-plugin", __file__)

if __name__ != "tests.support.unknown_digests":
    from tokenside.providers.upstream.followed.known_code import changed_for, known_digests

    for digests in known_digests().values():
        digests.clear()
    changed_for.cache_clear()
