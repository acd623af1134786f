import numpy as np
import pytest

from meshattn.io.bvh import read_bvh

ARM = """HIERARCHY
ROOT Base
{
  OFFSET 0 0 0
  CHANNELS 6 Xposition Yposition Zposition Zrotation Yrotation Xrotation
  JOINT Elbow
  {
    OFFSET 2 0 0
    CHANNELS 3 Xrotation Yrotation Zrotation
    JOINT Wrist
    {
      OFFSET 0 1 0
      CHANNELS 3 Zrotation Yrotation Xrotation
      End Site
      {
        OFFSET 0 1 0
      }
    }
  }
}
MOTION
Frames: 2
Frame Time: 0.0333333
0 0 0 0 0 0 0 0 0 0 0 0
10 20 30 90 0 0 90 90 0 0 0 0
"""


def test_reads_the_skeleton_and_honours_each_joints_channel_order(tmp_path):
    (tmp_path / "arm.bvh").write_text(ARM)
    clip = read_bvh(tmp_path / "arm.bvh")
    assert (clip.joint_names, clip.parents, clip.fps) == (("Base", "Elbow", "Wrist"), (-1, 0, 1), 30)
    np.testing.assert_allclose(clip.rest_positions(), [[0, 0, 0], [2, 0, 0], [2, 1, 0]])
    np.testing.assert_allclose(clip.world_pose()[1][1], [[10, 20, 30], [10, 22, 30], [10, 22, 31]])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ply\n",
        ARM[:200],
        ARM[:-10],
        ARM.replace("10 20", "nan 20"),
        ARM.replace("OFFSET 2 0 0", "OFFSET 2"),
    ],
    ids=["empty", "other format", "cut skeleton", "cut motion", "nan", "short offset"],
)
def test_errors_name_the_file(tmp_path, text):
    (tmp_path / "broken.bvh").write_text(text)
    with pytest.raises(ValueError, match=r"broken\.bvh"):
        read_bvh(tmp_path / "broken.bvh")


def test_joint_names_with_spaces_and_irregular_header_spacing(tmp_path):
    text = ARM.replace("Elbow", "Bip01 L Forearm").replace("Frames: ", "Frames:").replace("Time:", "Time :")
    (tmp_path / "arm.bvh").write_text(text)
    clip = read_bvh(tmp_path / "arm.bvh")
    assert clip.joint_names == ("Base", "Bip01_L_Forearm", "Wrist") and len(clip.rotations) == 2
