"""What a full pass of Python's garbage collector has to walk, while every thread waits."""

import gc


def references():
    gc.collect()
    return sum(len(gc.get_referents(tracked)) for tracked in gc.get_objects())
