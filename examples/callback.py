"""Run a curriculum with a callback: lengthen CartPole's pole after each good evaluation, and then stop.

The manual's page is docs/callbacks.md.
"""

import slm_lab


class Curriculum(slm_lab.Callback):
    def __init__(self, goal):
        self.goal, self.length = goal, 0.5

    def on_eval(self, session, rows):
        if rows[0]["total_reward"] >= self.goal:
            self.length += 0.1
            session.set_env_attr("length", self.length)  # on training's copies only
        session.record("pole_length", self.length)  # a new column of train.csv
        if self.length > 0.65:
            session.stop()


curriculum = Curriculum(goal=60)
run = slm_lab.train("CartPole-v1", frames=10_000, seed=0, callbacks=[curriculum])
frames = run.summary["sessions"][0]["frames"]
print(f"The pole reached a length of {curriculum.length:.1f} after {frames:,} frames.")
