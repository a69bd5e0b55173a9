"""Offloading: adds loads and stores to a finished schedule, so that it fits a level of memory.

    movables.py       each tensor's uses, and the gaps between them in which it can be away
    streaming.py      the steps that read a large weight in pieces
    eviction.py       which tensors leave, and for which space
    prefetch.py       how early each load starts, and how late each store is waited for
    steps.py          the schedule with those transfers in it
    host_updates.py   the other place for an update
    planner.py        all of that in turn

Activations, gradients, optimizer state and weights differ only in their gaps. It follows Huang et al. 2020,
"SwapAdvisor", and Rajbhandari et al. 2021, "ZeRO-Infinity" (https://arxiv.org/abs/2104.07857).
"""
