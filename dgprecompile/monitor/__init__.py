"""Sees what a live server compiles and tunes, in every JIT.

Hooks in the server's processes append to a journal. One relay on each node reads it, and writes the log's lines, the
events and the counts. Every process of a server imports some of this, so it imports little.
"""
