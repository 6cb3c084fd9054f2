"""Envs for asyncio tasks.

    the event loop                   the supervising thread              a worker
    envs.py, handle.py ── orders ──> thread.py, leases.py ── requests ──> service.py
                       <── futures ──                     <── answers ──

The loop posts orders and awaits futures. Who holds which env is changed by the supervising thread alone, so a
task that is cancelled cannot leave that half changed. Only a quick call goes past that thread: see `shortcut.py`.
The modules of the first column and `thread.py` import nothing heavy, because they are imported on the loop.
"""
