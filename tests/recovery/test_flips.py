import pytest
import torch

from meshattn.recovery.flips import flipped_frames, leftwards


def turning(degrees_a_frame, count=30):
    angles = torch.arange(count).mul(degrees_a_frame).deg2rad()
    return torch.stack([angles.cos(), torch.zeros(count), angles.sin()], 1)


def test_leftwards(body):
    rest = body.hierarchy.downsample(body.template, 1)
    directions = leftwards(body, torch.stack([rest + 3, rest * torch.tensor([-1, 1, -1])]))
    torch.testing.assert_close(directions, torch.tensor([[1.0, 0, 0], [-1, 0, 0]]), atol=0.05, rtol=0)


def test_flipped_frames_get_their_nearest_sound_neighbours():
    directions, continues = turning(2.0), torch.arange(30) > 0
    directions[[0, 14, 15]] *= -1
    assert list(flipped_frames(directions, continues)) == [(0, 1), (14, 13), (15, 16)]


@pytest.mark.parametrize("degrees_a_frame", [0.0, 5.0, 12.0, 20.0, 36.0, 60.0])
def test_real_turns_are_left_alone(degrees_a_frame):
    assert not list(flipped_frames(turning(degrees_a_frame), torch.arange(30) > 0))


def test_frames_across_a_cut_are_not_compared():
    directions, continues = turning(0.0), torch.arange(30) > 0
    directions[28:] *= -1
    continues[28] = False
    assert not list(flipped_frames(directions, continues))
