"""Behaviour cloning from a LeRobot dataset: from the last two observations, predict a chunk of actions.

    pip install "replay-core[video,compress,torch]"
    python examples/lerobot_chunks.py ROOT [--chunk 50] [--shrink 4] [--split 0:100] [--disk-dir DIR]

Each video frame is read once, at the load, and stored once as a JPEG however many windows hold it. With --disk-dir the
steps lie in files there, and only their indexes in memory, so the dataset may be larger than memory.
"""

import argparse

import torch
from torch import nn

import replay_core as rc
import replay_torch


class Policy(nn.Module):
    def __init__(self, cameras, chunk, action_size):
        super().__init__()
        self.encoders = nn.ModuleDict({name: self.make_encoder() for name in cameras})
        self.head = nn.Sequential(
            nn.LazyLinear(256),
            nn.ReLU(),
            nn.Linear(256, chunk * action_size),
            nn.Unflatten(1, (chunk, action_size)),
        )

    @staticmethod
    def make_encoder():
        return nn.Sequential(
            nn.LazyConv2d(16, 5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
        )

    def forward(self, obs):
        features = [obs["state"].float().flatten(1)]
        for name, encoder in self.encoders.items():
            frames = obs["images"][name]  # [batch, 2, height, width, channels]
            features.append(encoder(frames.permute(0, 1, 4, 2, 3).flatten(1, 2) / 255))
        return self.head(torch.cat(features, 1))


def shrink_images(steps, factor):
    """Keep the state, and every `factor`-th pixel of each camera."""
    for key in ("obs", "next_obs"):
        obs = steps[key]
        cameras = obs.get("images", {})
        if "image" in obs:
            cameras = {"image": obs["image"]}
        images = {name: frames[:, ::factor, ::factor] for name, frames in cameras.items()}
        steps[key] = {"state": obs["state"], "images": images}
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", help="the folder that holds meta/, data/ and videos/")
    parser.add_argument("--chunk", type=int, default=50, help="actions to predict")
    parser.add_argument("--shrink", type=int, default=4, help="keep every n-th pixel")
    parser.add_argument("--split", help="a split's name, or a range of episodes")
    parser.add_argument("--disk-dir", help="a folder on a fast disk, for the table's data")
    parser.add_argument("--quality", type=int, default=90, help="of the JPEGs")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=64)
    options = parser.parse_args()
    torch.manual_seed(0)

    with rc.open_dataset(options.root, split=options.split) as dataset:
        print(dataset)
        client = rc.local([rc.Table("demos", dataset.num_rows, seed=0)], disk_dir=options.disk_dir)
        has_cameras = any(name.startswith("observation.image") for name in dataset.fields)
        rc.load(
            client,
            "demos",
            dataset,
            item=rc.Steps(),
            transform=lambda steps: shrink_images(steps, options.shrink),
            compress={"obs/images": rc.Jpeg(options.quality)} if has_cameras else None,
        )
    info = client.info("demos")
    print(f"{info.size:,} steps in {info.bytes / 1e6:.1f} MB")

    policy = Policy(info.signature["obs"].get("images", {}), options.chunk, info.signature["action"].shape[-1])
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    view = rc.Window({"obs": [-1, 0], "action": range(options.chunk)})
    batches = replay_torch.ReplayDataset(client, "demos", options.batch_size, view=view, num_batches=options.updates)
    with client, batches:
        for update, (_, data) in enumerate(batches):
            errors = (policy(data["obs"]) - data["action"]).abs().mean(-1)
            loss = errors[data["mask"]["action"]].mean()  # a chunk may reach past its episode's end
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if update % 100 == 0 or update == options.updates - 1:
                print(f"update {update}: L1 loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
