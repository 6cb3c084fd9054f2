"""What `envherd top` concludes from its figures. tests/end_to_end/test_seeing_inside.py runs it on real workers."""

import dataclasses

from envherd._cli.top.sampling import WorkerView, _verdict


def test_the_verdict_names_the_first_of_several_stuck_workers():
    blank = dict.fromkeys(field.name for field in dataclasses.fields(WorkerView))
    stuck = {**blank, "state": "step", "seconds_in_state": 9.0}
    workers = [WorkerView(**{**stuck, "index": index, "flags": ["stuck"]}) for index in range(3)]
    assert _verdict(workers, share=1.0) == "worker 0 has been in step for 9 s; and 2 more"
