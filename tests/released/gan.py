"""A GAN with two optimizers, as a plain PyTorch program and ported."""

import sys

import torch
from accelerate import Accelerator
from common.run import Run
from torch import nn
from torch.nn.functional import softplus

from common import launch, options
from common.data import Data


class Ring(torch.utils.data.Dataset):
    """Each point comes with the generator's noise, which then follows the sample to whichever process it lands on."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.tensor([index, index + torch.pi / 2]).sin(), torch.randn(4)


def build():
    generator, critic = (nn.Sequential(nn.Linear(a, 16), nn.Tanh(), nn.Linear(16, b)) for a, b in ((4, 2), (2, 1)))
    return (
        generator,
        critic,
        torch.optim.Adam(generator.parameters(), 2e-3),
        torch.optim.Adam(critic.parameters(), 8e-3),
    )


def plain(epochs):
    torch.manual_seed(0)
    generator, critic, generator_optimizer, critic_optimizer = build()
    for loader in epochs:
        for real, noise in loader:
            fake = generator(noise)
            critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()
            critic_optimizer.zero_grad()
            critic_loss.backward()
            critic_optimizer.step()
            loss = softplus(-critic(fake)).mean()
            generator_optimizer.zero_grad()
            loss.backward()
            generator_optimizer.step()
    return generator


def parse_args(argv):
    recipe = dict(global_batch_size=16, epochs=4, keep_checkpoints=99, checkpoint_every_steps=3)
    return options.Parser(__file__, __doc__, {"reference": recipe}).resolve(argv)


def main(args):
    accelerator = Accelerator(**launch.settings(args))
    launch.start(accelerator, args)
    with Run(accelerator, args, Data.from_datasets(args, train=Ring())) as run:
        generator, critic, generator_optimizer, critic_optimizer = accelerator.prepare(*build())
        loader = accelerator.prepare(run.train_loader())
        for _epoch in run.epochs(generator, generator_optimizer):
            for (real, noise), share in run.batches(loader):
                fake = generator(noise)
                critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).sum() * share
                critic_optimizer.zero_grad()
                accelerator.backward(critic_loss)
                critic_optimizer.step()
                loss = softplus(-critic(fake)).sum() * share
                generator_optimizer.zero_grad()
                accelerator.backward(loss)
                generator_optimizer.step()
                run.end_batch(loss, critic=critic_loss)


if __name__ == "__main__":
    main(parse_args(sys.argv[1:]))
