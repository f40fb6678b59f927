"""Generators, and plain attributes that training has changed. Begin at `state`.

`scope` says where the search goes, `baseline` notes how the script's objects began, and `places` finds what differs
now. `rules` and `texts` say what is left to the script, `nodes` stores the rest, and `backup` holds a value in memory.
"""
