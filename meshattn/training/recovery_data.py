"""The stream of rendered batches that trains the recovery networks."""

from collections.abc import Sequence

from torch import nn

from meshattn.body import Body
from meshattn.body.retarget import Motion
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.poses import PoseSampler
from meshattn.synthetic.sequences import Conditions, DepthSynthesizer, Sequences

# Rendering takes about 1,500 kernel launches for any batch size, and about 2 MB per frame.
_GPU_FRAMES_PER_RENDER = 1280


class BatchRenderer(nn.Module):
    """Renders the batch of any step from the seed and the step alone, so a resumed run gets the same data.

    Step s has windows of `window_lengths[s % len(window_lengths)]` frames. A GPU renders the batches of
    several steps with the same position in that cycle at once, and keeps them until they are used.
    """

    def __init__(
        self,
        body: Body,
        motions: Sequence[Motion],
        conditions: Conditions,
        point_count: int,
        frames_per_step: int,
        window_lengths: Sequence[int],
    ) -> None:
        super().__init__()
        self.poses, self.synthesizer = PoseSampler(motions), DepthSynthesizer(body, point_count)
        self.conditions, self.frames_per_step = conditions, frames_per_step
        self.window_lengths = window_lengths
        self._chunks: dict[int, tuple[tuple[int, ...], Sequences]] = {}

    def forward(self, seed: tuple[int, ...], step: int) -> Sequences:
        cycle, position = divmod(step, len(self.window_lengths))
        window_length = self.window_lengths[position]
        window_count, batch_count = max(1, self.frames_per_step // window_length), self.get_batch_count()
        batch_index = cycle % batch_count
        chunk_seed = (*seed, step - batch_index * len(self.window_lengths))
        if position not in self._chunks or self._chunks[position][0] != chunk_seed:
            rng = Dice(chunk_seed, self.synthesizer.faces.device)
            poses = self.poses(rng, batch_count * window_count, window_length)
            self._chunks[position] = chunk_seed, self.synthesizer(rng, *poses, self.conditions)
        _, chunk = self._chunks[position] if batch_index + 1 < batch_count else self._chunks.pop(position)
        return Sequences(*(tensor.narrow(0, batch_index * window_count, window_count) for tensor in chunk))

    def get_batch_count(self) -> int:
        """The number of batches that are rendered at once."""
        return 1 if self.synthesizer.faces.is_cpu else max(1, _GPU_FRAMES_PER_RENDER // self.frames_per_step)
