"""tf-agents: DQN in a Python environment, with a compiled driver, a replay buffer and decaying exploration."""

import numpy as np
import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import PyEnvironment, TFPyEnvironment
from tf_agents.networks.q_network import QNetwork
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import BoundedArraySpec
from tf_agents.trajectories import time_step
from tf_agents.utils import common


class Corridor(PyEnvironment):
    """Walk left or right; only the right end pays."""

    def action_spec(self):
        return BoundedArraySpec((), np.int32, 0, 1)

    def observation_spec(self):
        return BoundedArraySpec((1,), np.float32, -3, 3)

    def _reset(self):
        self.place = 0
        return time_step.restart(np.float32([0]))

    def _step(self, action):
        if abs(self.place) == 3:
            return self._reset()
        self.place += 2 * int(action) - 1
        ending = time_step.termination if abs(self.place) == 3 else time_step.transition
        return ending(np.float32([self.place]), float(self.place == 3))


def train(mistake):
    world = TFPyEnvironment(Corridor())
    updates, progress = tf.Variable(0, dtype=tf.int64, trainable=False), {"rounds": 0}

    def exploration():
        if mistake:
            return 1.0 - 0.05 * progress["rounds"]  # planted
        return 1.0 - 0.05 * tf.cast(updates, tf.float32)

    network = QNetwork(world.observation_spec(), world.action_spec(), fc_layer_params=(16,))
    agent = DqnAgent(
        world.time_step_spec(),
        world.action_spec(),
        network,
        tf.keras.optimizers.Adam(0.01),
        epsilon_greedy=exploration,
        target_update_period=4,
        train_step_counter=updates,
    )
    agent.initialize()
    memory = TFUniformReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=2000)
    collect = common.function(DynamicStepDriver(world, agent.collect_policy, [memory.add_batch], num_steps=200).run)
    learn = common.function(agent.train)
    samples = iter(memory.as_dataset(sample_batch_size=16, num_steps=2))
    for progress["rounds"] in range(16):
        collect()
        learn(next(samples)[0])
    return network.trainable_variables
