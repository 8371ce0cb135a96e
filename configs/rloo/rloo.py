"""RLOO (arXiv 2402.14740): each rollout's baseline is the mean reward of the others in its group."""

from statistics import fmean

import tandem


class RLOO(tandem.Algorithm):
    def advantages(self, rollouts):
        rewards = [rollout.reward for rollout in rollouts]
        return [reward - fmean(rewards[:place] + rewards[place + 1 :]) for place, reward in enumerate(rewards)]

    def metrics(self, groups):
        sizes = [abs(rollout.advantage) for group in groups for rollout in group.trainable]
        return super().metrics(groups) | {"algorithm/advantage_size": fmean(sizes)}
