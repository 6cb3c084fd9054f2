"""Envs for asyncio tasks.

    the event loop                   the supervising thread              a worker
    envs.py, handle.py ── orders ──> manager.py, slots.py ── requests ──> service.py
                       <── futures ──                     <── answers ──

The loop only posts orders and awaits futures. Who holds which env is known to the supervising thread alone, so a
task that is cancelled cannot leave that half changed. The modules of the first column and `manager.py` import
nothing heavy, because they are imported on the loop.
"""
