"""Generators, and plain attributes that training has changed, found by what they are. Begin at `state`.

`baseline` notes how the script's objects began, `changes` finds what differs now, `values` stores it, and `backup`
holds a value in memory for a while.
"""
