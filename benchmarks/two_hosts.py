"""Train across two hosts, kill one, and compare the weights with an uninterrupted run's.

sudo python benchmarks/two_hosts.py --save work/two-hosts

The hosts are Linux network namespaces joined by a veth pair, so this needs root and `ip`. They
share the file system, as a cluster's machines do. Each host's output is saved beside its run.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

ADDRESSES = ("10.213.0.1", "10.213.0.2")
NAMESPACES = tuple(f"runner-{os.getpid()}-{host}" for host in (0, 1))
DEVICE = "cable"
STEPS = 300
FLAGS = (
    "--model TinyFlow --model_levels 2 --crop_size 32 48 --batch_size 2 --number_workers 1 "
    "--training_dataset SyntheticFlow --training_dataset_length 200 --training_dataset_size 48 64 "
    "--validation_dataset SyntheticFlow --validation_dataset_length 5 --validation_frequency 1 "
    "--validation_dataset_size 48 64 --scheduler WarmupCosine --callback EMA --devices cpu "
    f"--total_steps {STEPS} --checkpoint_frequency 20 --resume"
)
PATIENCE = 600


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def two_hosts() -> Iterator[None]:
    """Create the two connected namespaces, and remove them and their processes afterwards."""
    try:
        for name in NAMESPACES:
            ip(f"netns add {name}")
        first, second = NAMESPACES
        ip(f"-n {first} link add {DEVICE} type veth peer name {DEVICE} netns {second}")
        for name, address in zip(NAMESPACES, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {DEVICE}")
            ip(f"-n {name} link set {DEVICE} up")
            ip(f"-n {name} link set lo up")
        yield
    finally:
        for host, name in enumerate(NAMESPACES):
            kill(processes_on(host))
            subprocess.run(["ip", "netns", "delete", name])


def start(host: int, folder: Path) -> subprocess.Popen[bytes]:
    """Start torchrun on one host."""
    torchrun = (
        f"-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --max-restarts 3 "
        f"--rdzv_backend c10d --rdzv_endpoint {ADDRESSES[0]}:29400 --rdzv_id {folder.name} "
        # The namespaces share one host name, so torchrun cannot tell these two from it.
        f"--local_addr {ADDRESSES[host]} --rdzv_conf is_host={int(host == 0)}"
    )
    command = ["ip", "netns", "exec", NAMESPACES[host], sys.executable, *torchrun.split()]
    command += ["-m", "runner", *FLAGS.split(), "--save", str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": DEVICE, "OMP_NUM_THREADS": "1"}
    # Or restarted processes would read the addresses of the dead ones from torchrun's store.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with Path(f"{folder}-host{host}.txt").open("ab") as output:
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output)


def processes_on(host: int) -> list[int]:
    listing = subprocess.run(["ip", "netns", "pids", NAMESPACES[host]], capture_output=True)
    return [int(pid) for pid in listing.stdout.split()]


def kill(pids: list[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_for_step(step: int, folder: Path, launchers: list[subprocess.Popen[bytes]]) -> None:
    metrics, deadline = folder / "metrics.jsonl", time.monotonic() + PATIENCE
    while not metrics.exists() or metrics.read_text().count('"training"') < step:
        if time.monotonic() > deadline or any(each.poll() is not None for each in launchers):
            sys.exit(f"the run did not reach step {step}; see {folder}-host*.txt")
        time.sleep(0.05)


def train(folder: Path, is_broken: bool) -> dict[str, torch.Tensor]:
    """Train on both hosts and return the weights. If `is_broken`, interrupt it three times."""
    launchers = [start(host, folder) for host in (0, 1)]
    if is_broken:
        wait_for_step(70, folder, launchers)
        print("Killing the first host's training process, which torchrun starts again")
        kill([pid for pid in processes_on(0) if pid != launchers[0].pid])

        wait_for_step(150, folder, launchers)
        print("Killing all of the second host, and starting it again")
        kill(processes_on(1))
        launchers[1].wait()
        launchers[1] = start(1, folder)

        wait_for_step(230, folder, launchers)
        print("Sending SIGTERM to every process, as a scheduler does, and starting both again")
        kill(processes_on(0) + processes_on(1), signal.SIGTERM)
        for launcher in launchers:
            launcher.wait(PATIENCE)
        launchers = [start(host, folder) for host in (0, 1)]
    if any(launcher.wait(PATIENCE) for launcher in launchers):
        sys.exit(f"the run failed; see {folder}-host*.txt")
    checkpoint = torch.load(folder / "TinyFlow_checkpoint.pth.tar", weights_only=True)
    weights: dict[str, torch.Tensor] = checkpoint["state_dict"]
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, default=Path("work/two-hosts"))
    root = parser.parse_args().save
    if root.exists():
        sys.exit(f"{root} exists; name a new folder with --save")
    root.mkdir(parents=True)
    with two_hosts():
        unbroken, broken = train(root / "unbroken", False), train(root / "broken", True)
    if differing := [name for name in unbroken if not torch.equal(unbroken[name], broken[name])]:
        sys.exit(f"{len(differing)} of {len(unbroken)} tensors differ, such as {differing[0]}")
    print(f"After {STEPS} steps, all {len(unbroken)} tensors equal those of the unbroken run")


if __name__ == "__main__":
    main()
