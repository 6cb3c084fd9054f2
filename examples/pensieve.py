"""Learn to choose a video's bitrate, as in Pensieve (Mao, Netravali and Alizadeh, SIGCOMM 2017).

In each epoch every actor plays one video on a simulated network and sends its rollout. The learner takes one
actor-critic step and publishes the new policy.

    pip install ".[examples]"
    python examples/pensieve.py                                    # on synthetic traces
    python examples/pensieve.py --traces DIR --test-traces DIR     # files of lines: seconds, Mbit/s
"""

import argparse
import functools
import math
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import envherd

MBPS = np.array([0.3, 0.75, 1.2, 1.85, 2.85, 4.3])
CHUNKS, CHUNK_SECONDS, BUFFER_SECONDS = 48, 4.0, 60.0
ROUND_TRIP, PAYLOAD_SHARE = 0.08, 0.95
FIRST_LEVEL, STALL_PENALTY, DISCOUNT = 1, 4.3, 0.99
# Chosen on training traces alone, by benchmarks/tune_pensieve.py.
POLICY_RATE, LAST_ENTROPY_WEIGHT, ROUGHNESS = 3e-4, 0.1, 0.0
# The video: megabits for each chunk at each bitrate. Some scenes compress better than others.
SIZES = MBPS * CHUNK_SECONDS * np.random.default_rng(0).uniform(0.85, 1.15, (CHUNKS, 1))

# What systems, editors and people leave in a folder of data.
NO_TRACE = re.compile(r"^([.~]|readme|licen[cs]e|thumbs\.db$|desktop\.ini$)|(\.(md|rst|pdf|png|bak|swp)|~)$", re.I)


# Traces. One is two lists: how long each interval lasts, and its Mbit/s.


def synthetic_traces(count, seed):
    """Bandwidth that wanders around a level, which jumps now and then."""
    rng = np.random.default_rng(seed)
    traces = []
    for _ in range(count):
        levels = rng.uniform(0.5, 3.0) * rng.lognormal(0, 0.4, 20)
        mbps = np.repeat(levels, rng.integers(5, 30, 20))
        traces.append(([1.0] * len(mbps), (mbps * rng.lognormal(0, 0.2, len(mbps))).tolist()))
    return traces


def cells_of(line):
    """Commas are decimal marks in a line that has semicolons or tabs between its numbers."""
    content = re.split(r"#(?!N/A|[A-Z/0]+[!?])", line)[0]  # a spreadsheet's #N/A or #REF! is no comment
    if re.fullmatch(r'[\s"]*\d+(,\d+)?"?[;\t]+\s*"?\d+(,\d+)?[\s";]*', content):
        if re.search(r"[1-9]\d{0,2},\d{3}\b", content) and not re.search(r",(\d{1,2}|\d{4,})\b|\b0,", content):
            return [content]  # 1,250 is one and a quarter here, and over a thousand there
        content = content.replace(",", ".")
    return re.findall(r'[^\s,;|"\x1a]+', content)


def is_title(cells):
    """It has a word, and no two numbers side by side, which would be data with a remark."""
    has_word = any(re.match(r"(?!(n/?a|nan|null|inf)$)[^\W\d]", cell, re.I) for cell in cells)
    return has_word and not re.search(r"(^| )[\d.]+ [\d.]+( |$)", " ".join(cells))


def data_lines(text):
    """Each line's number, text and cells, without the titles, headers and row numbers that programs add."""
    lines = [(number, line, cells) for number, line in enumerate(text.splitlines(), 1) if (cells := cells_of(line))]
    while lines and is_title(lines[0][2]):
        del lines[0]
    if len(lines) > 1 and lines[0][2] == ["0", "1"]:
        # pandas names its columns 0 and 1. As data, they would not be followed by time 0, or by times with a point.
        following = lines[1][2]
        if len(following) == 3 or "." in following[0] or following[0] == "0":
            del lines[0]
    if all(cells[0] == str(place) and len(cells) == 3 for place, (_, _, cells) in enumerate(lines)):
        return [(number, line, cells[1:]) for number, line, cells in lines]
    return lines


def read_trace(path):
    """A file of two numbers a line. Blank lines, `#` comments, and titles or headers above the data are skipped."""
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    rows = []
    for number, line, cells in data_lines(text):
        try:
            seconds, mbps = map(float, cells)
        except ValueError:
            raise ValueError(
                f"{path}, line {number}: expected seconds and Mbit/s, such as '5.0 1.25', got {line[:60]!r}. "
                "Write two numbers, with a point as the decimal mark, and no units or thousands separators."
            ) from None
        if not (math.isfinite(seconds) and 0 <= mbps < math.inf):
            raise ValueError(f"{path}, line {number}: numbers must be finite, and Mbit/s at least 0, got {line!r}")
        if rows and seconds < rows[-1][0]:
            raise ValueError(f"{path}, line {number}: time must not go back, got {seconds} after {rows[-1][0]}")
        rows.append((seconds, mbps))
    times, mbps = np.array(rows).reshape(-1, 2).T
    durations, mbps = np.diff(times), mbps[1:]  # each rate was measured over the interval that ends on its line
    if not durations @ mbps > 0:
        raise ValueError(f"{path} carries no data: it needs two or more lines of seconds and Mbit/s, above 0")
    return durations.tolist(), mbps.tolist()


def read_traces(folder):
    paths = sorted(path for path in folder.iterdir() if path.is_file() and not NO_TRACE.search(path.name))
    if not paths:
        raise ValueError(f"{folder} holds no trace files")
    return [read_trace(path) for path in paths]


# The simulator


class Link:
    """A network that follows a trace, round and round."""

    def __init__(self, trace, start):
        self.durations, self.mbps = trace
        self.at, self.spent = start, 0.0

    def use(self, megabits=math.inf, seconds=math.inf):
        """Go on until this much is downloaded or this long has passed. Returns the seconds taken."""
        taken = 0.0
        while True:
            rate, left = self.mbps[self.at] * PAYLOAD_SHARE, self.durations[self.at] - self.spent
            needed = min(megabits / rate if rate else math.inf, seconds - taken)
            if needed <= left:
                self.spent += needed
                return taken + needed
            taken, megabits = taken + left, megabits - rate * left
            self.at, self.spent = (self.at + 1) % len(self.mbps), 0.0


def play(choose, trace, start=0):
    """Stream the video. `choose(state)` picks the bitrate of each chunk but the first: 47 states, levels, rewards."""
    link, state = Link(trace, start), np.zeros((6, 8), np.float32)
    level, buffered = FIRST_LEVEL, 0.0
    states, levels, rewards = [], [], []
    for chunk in range(CHUNKS):
        last = level
        if chunk:
            level = choose(state)
        size = float(SIZES[chunk, level])
        delay = link.use(megabits=size) + ROUND_TRIP
        stall = max(0.0, delay - buffered)
        buffered = max(0.0, buffered - delay) + CHUNK_SECONDS
        if buffered > BUFFER_SECONDS:
            buffered -= link.use(seconds=buffered - BUFFER_SECONDS)
        if chunk:
            states.append(state)
            levels.append(level)
            rewards.append(float(MBPS[level] - STALL_PENALTY * stall - abs(MBPS[level] - MBPS[last])))
        state = np.concatenate([state[:, 1:], state[:, :1]], axis=1)
        state[:4, -1] = MBPS[level] / MBPS[-1], buffered / 10, size / delay / 2, delay / 10
        state[4] = 0
        state[4, :6] = SIZES[(chunk + 1) % CHUNKS] / 8
        state[5, -1] = (CHUNKS - 1 - chunk) / CHUNKS
    return states, levels, rewards


def buffer_based(state):
    """The baseline: the lowest bitrate under 5 seconds of buffer, the highest over 15, and linear between."""
    return int(np.clip((10 * state[1, -1] - 5) / 10, 0, 1) * (len(MBPS) - 1))


def score(choose, traces):
    """The mean reward of a chunk."""
    return float(np.mean([play(choose, trace)[2] for trace in traces]))


# The agent


def network(outputs):
    return nn.Sequential(
        nn.Flatten(-2), nn.Linear(48, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, outputs)
    )


def chooser(weights, rng=None):
    """The policy as `choose(state)`: its best bitrate, or with `rng` a draw. On one state NumPy is the faster."""
    w1, b1, w2, b2, w3, b3 = (tensor.numpy() for tensor in weights.values())

    def choose(state):
        logits = w3 @ np.maximum(w2 @ np.maximum(w1 @ state.ravel() + b1, 0) + b2, 0) + b3
        # The largest logit after Gumbel noise is a draw from the softmax.
        return int((logits + rng.gumbel(size=len(MBPS)) if rng else logits).argmax())

    return choose


def act(actor, traces, epochs):
    """An actor: one video for each version of the policy. It returns as soon as it has sent the last."""
    rng = np.random.default_rng(actor.seed)
    for _ in range(epochs):
        choose = chooser(actor.weights(wait=True), rng)
        durations, mbps = traces[rng.integers(len(traces))]
        # A ROUGHNESS above 0 scales and roughens the trace anew each time, so that it cannot be learned by heart.
        mbps = (rng.lognormal(0, ROUGHNESS) * rng.lognormal(0, ROUGHNESS, len(mbps)) * mbps).tolist()
        states, levels, rewards = play(choose, (durations, mbps), int(rng.integers(len(mbps))))
        actor.send(([torch.from_numpy(state) for state in states], levels, rewards))


def update(policy, critic, optimizer, rollouts, entropy_weight):
    """One step of advantage actor-critic on a rollout from each actor."""
    states, levels, rewards = zip(*rollouts, strict=True)
    states, levels = torch.stack([torch.stack(each) for each in states]), torch.tensor(levels)
    # An outage costs hundreds whatever is chosen. Unclipped, it would drown all else in the batch.
    rewards = np.maximum(rewards, -20.0)
    values = 10 * critic(states)[..., 0]
    estimates = values.detach().numpy()
    following = np.pad(estimates[:, 1:], ((0, 0), (0, 1)))
    advantages = rewards + DISCOUNT * following - estimates
    for step in range(advantages.shape[1] - 2, -1, -1):  # generalised advantage estimation
        advantages[:, step] += DISCOUNT * 0.8 * advantages[:, step + 1]
    advantages = torch.from_numpy(advantages).float()

    log_p = policy(states).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    gain = log_p.gather(-1, levels[..., None])[..., 0] * advantages + entropy_weight * entropy
    optimizer.zero_grad()
    (nn.functional.mse_loss(values, values.detach() + advantages) - gain.mean()).backward()
    optimizer.step()


def train(traces, test_traces, epochs, num_actors, seed):
    """Returns the test reward as (epoch, reward) pairs."""
    torch.set_num_threads(1)  # the networks are small, and the actors need the cores
    torch.manual_seed(seed)
    policy, critic = network(len(MBPS)), network(1)
    optimizer = torch.optim.RMSprop(
        [{"params": policy.parameters(), "lr": POLICY_RATE}, {"params": critic.parameters(), "lr": 1e-3}]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, epochs)
    curve = [(0, score(chooser(policy.state_dict()), test_traces))]
    epoch = consumed = 0
    job = functools.partial(act, traces=traces, epochs=epochs)
    with envherd.Actors(job, num_actors, weights=policy.state_dict(), seed=seed) as actors:
        while messages := actors.gather():  # empty once the actors have returned
            epoch, consumed = epoch + 1, consumed + len(messages)
            entropy_weight = LAST_ENTROPY_WEIGHT ** (epoch / epochs)  # it begins at 1
            update(policy, critic, optimizer, [message.data for message in messages], entropy_weight)
            schedule.step()
            actors.publish(policy.state_dict())
            if epoch % max(10, epochs // 25) == 0 or epoch == epochs:
                curve.append((epoch, score(chooser(policy.state_dict()), test_traces)))
                print(f"epoch {epoch:>6}  test reward {curve[-1][1]:7.3f}", flush=True)
    print(f"consumed {epoch} epochs, {consumed} rollouts")
    return curve


def plot(curve, baseline, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".", label="learned policy")
    axes.axhline(baseline, color="gray", linestyle="--", label="buffer-based")
    axes.set(xlabel="epoch", ylabel="mean reward of a chunk, test traces")
    axes.set_ylim(bottom=min(baseline, curve[-1][1]) - 0.5, top=max(baseline, *(y for _, y in curve)) + 0.1)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=2000)
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--traces", type=Path, metavar="DIR", help="to train on (default: synthetic)")
    parser.add_argument("--test-traces", type=Path, metavar="DIR", help="to score on (default: a fifth, held out)")
    parser.add_argument("--plot", type=Path, default=Path("pensieve.png"), metavar="FILE")
    args = parser.parse_args()
    if min(args.epochs, args.actors) < 1 or args.seed < 0:
        parser.error("--epochs and --actors must be at least 1, and --seed at least 0")
    if not args.plot.parent.is_dir() or args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot must be a .png, .svg or .pdf file in a folder that exists, got {args.plot}")
    try:
        traces = read_traces(args.traces) if args.traces else synthetic_traces(100, seed=0)
        if args.test_traces:
            test_traces = read_traces(args.test_traces)
        elif len(traces) < 2:
            raise ValueError("one trace leaves none to hold out: add more, or pass --test-traces")
        else:
            test_traces = traces[::5]
            del traces[::5]
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    curve = train(traces, test_traces, args.epochs, args.actors, args.seed)
    baseline = score(buffer_based, test_traces)
    print(f"test reward: learned {curve[-1][1]:.3f}, buffer-based {baseline:.3f}")
    plot(curve, baseline, args.plot)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()
