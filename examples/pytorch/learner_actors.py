"""One learner publishes a policy, and several actors follow it.

python examples/pytorch/learner_actors.py

The game is to name a Fashion-MNIST picture. An actor is told only whether its guess was right, and
passes that to the learner, which never sees a label.
"""

import argparse
from pathlib import Path

import fashion_mnist
import torch
from torch import multiprocessing, nn
from torch.distributions import Categorical

import aps
import aps.torch


def new_policy():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))


@torch.no_grad()
def act(seed, address, folder, experience):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    experience.cancel_join_thread()  # the learner won't read our last games
    policy, (images, labels) = new_policy(), fashion_mnist.load("train", folder)
    with aps.torch.attach(policy, address=address, readonly=True) as reader:
        for version in reader.follow():  # whole versions only, until the job stops
            rows = torch.randint(len(labels), (256,))
            choice = Categorical(logits=policy(images[rows]))
            guesses = choice.sample()
            games = rows, guesses, choice.log_prob(guesses), (guesses == labels[rows]).float()
            experience.put((version, [each.numpy() for each in games]))


def learn(policy, ps, images, experience, updates):
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-3)
    for update in range(updates):
        version, games = experience.get(timeout=120)
        while not experience.empty():  # the newest are the most use
            version, games = experience.get()
        rows, guesses, log_prob, rewards = map(torch.from_numpy, games)
        choice = Categorical(logits=policy(images[rows]))
        ratio = (choice.log_prob(guesses) - log_prob).exp().clamp(max=2)  # actors lag a little
        optimizer.zero_grad()
        (-ratio * (rewards - rewards.mean()) - 0.1 * choice.entropy()).mean().backward()
        optimizer.step()
        ps.send_param()
        ps.wait()
        if update % 100 == 0:
            print(f"update {update}: reward {rewards.mean():.2f} with version {version}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DATA)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy, (images, _) = new_policy(), fashion_mnist.load("train", args.data)
    spawn = multiprocessing.get_context("spawn")
    experience = spawn.Queue()
    with aps.LocalCluster() as cluster, aps.torch.attach(policy, address=cluster.address) as ps:
        shared = cluster.address, args.data, experience
        actors = [spawn.Process(target=act, args=(n, *shared)) for n in range(args.actors)]
        for actor in actors:
            actor.start()
        learn(policy, ps, images, experience, args.updates)
    for actor in actors:
        actor.join()
    score = fashion_mnist.accuracy(policy, *fashion_mnist.load("t10k", args.data))
    print(f"final accuracy {score:.4f}")


if __name__ == "__main__":
    main()
