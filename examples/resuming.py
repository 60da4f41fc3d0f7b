"""Interrupt a run, resume it from its folder, and check that it ends as an uninterrupted run does.

The manual's page is docs/resuming.md.
"""

import signal

import slm_lab


class PressControlC(slm_lab.Callback):
    """Stands in for you, once, halfway through the run."""

    def __init__(self):
        self.pressed = False

    def on_log(self, session, rows):
        if session.frame >= 1000 and not self.pressed:
            self.pressed = True
            signal.raise_signal(signal.SIGINT)


try:
    slm_lab.train("CartPole-v1", frames=2000, seed=0, callbacks=[PressControlC])
except KeyboardInterrupt:
    print("Interrupted, after saving a checkpoint.")

resumed = slm_lab.open_run("latest").resume()  # or name the run's folder
whole = slm_lab.train("CartPole-v1", frames=2000, seed=0)

hashes = [run.summary["sessions"][0]["weights_sha256"] for run in (resumed, whole)]
print("The weights are the same:", hashes[0] == hashes[1])

resumed.resume(frames=3000)  # a finished run can also train on, to a larger budget
