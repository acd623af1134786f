"""From a sequence of depth clouds to body meshes."""
