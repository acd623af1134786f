import pytest
import torch

from meshattn.synthetic.demo import demo_motion
from meshattn.synthetic.dice import Dice
from meshattn.synthetic.poses import PoseSampler
from meshattn.synthetic.sequences import NOT_BODY, Conditions, DepthSynthesizer

# "masked" runs the GPU's fixed-shape code path on the CPU.
DEVICES = ["cpu", "masked", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def render(monkeypatch):
    from meshattn.body import Body

    def render(conditions, seed=0, device="cpu"):
        if device == "masked":
            monkeypatch.setattr("meshattn.synthetic.subset.can_compact", lambda mask: False)
            device = "cpu"
        dice = Dice(seed, device)
        poses = PoseSampler([demo_motion(60)]).to(device)(dice, 8, 2)
        return DepthSynthesizer(Body.load(), 800).to(device)(dice, *poses, conditions)

    return render


def gaps_to_places(sequences):
    places = sequences.places.clamp_min(0)[..., None].expand(-1, -1, -1, 3)
    return (sequences.clouds - sequences.vertices.gather(2, places)).norm(dim=-1)[
        sequences.places != NOT_BODY
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_clean_points_lie_beside_their_places(render, device):
    sequences = render(Conditions(), device=device)
    assert sequences.clouds.shape == (8, 2, 800, 3) and sequences.present.all()
    assert (sequences.places != NOT_BODY).all()
    assert gaps_to_places(sequences).max() < 0.06


@pytest.mark.parametrize("device", DEVICES)
def test_clothes_stand_off_the_body_and_clutter_is_labelled(render, device):
    sequences = render(Conditions(1, 1), device=device)
    assert 0.01 < (sequences.places == NOT_BODY).float().mean() < 0.5
    assert (
        gaps_to_places(render(Conditions(), device=device)).median() + 0.003
        < gaps_to_places(sequences).median()
        < 0.04
    )


@pytest.mark.parametrize("device", DEVICES)
def test_empty_scenes_hold_no_body(render, device):
    sequences = render(Conditions(1, 1, 1), device=device)
    assert sequences.present.float().mean() < 0.5 and sequences.clouds.isfinite().all()
    assert (sequences.places[~sequences.present] == NOT_BODY).all()


@pytest.mark.parametrize("device", DEVICES)
def test_the_seed_decides_everything(render, device):
    first, again, other = (render(Conditions(1, 0.5), seed, device).clouds for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_poses_are_rotations_and_windows_move_smoothly():
    rotations, _ = PoseSampler([demo_motion(60)])(Dice(0), 200, 3)
    torch.testing.assert_close(rotations.det(), torch.ones(200, 3, 24))
    assert 0 < rotations.diff(dim=1).abs().max() < 0.8
