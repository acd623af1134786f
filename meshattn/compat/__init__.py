"""Other libraries' calls, over the ops: `pointnet2`, `pytorch3d`, `torch_cluster` and `pyg_lib`."""
