"""Makes the threads of gloo run only when their rank waits, as on a busy machine."""

import os
from pathlib import Path

from mmengine.hooks import Hook


class StarveGlooHook(Hook):
    def before_val(self, runner):
        cores = sorted(os.sched_getaffinity(os.getppid()))
        affinity = {cores[runner.rank % len(cores)]}
        os.sched_setaffinity(0, affinity)
        for thread in Path("/proc/self/task").iterdir():
            if "gloo_run" in (thread / "comm").read_text():
                os.sched_setaffinity(int(thread.name), affinity)
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
