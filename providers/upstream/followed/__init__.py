"""Notices when code of vLLM or transformers that Tokenside follows has changed.

A module that restates some of their logic, or relies on it, lists that code in a `FOLLOWS`
constant, by the part of Tokenside that needs it. A name there is `module:Class.method`,
`module:Class`, `module:function`, or a whole `module`. Each text file here holds the digests of all
that code on one tested version of vLLM, with that version's transformers.

A part calls `require_known` before it is built. The parts "stock" and "generation" do not: they
cannot be switched off, so their lists serve only `make upgrade`.
"""
