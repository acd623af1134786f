"""Operations on meshes and cameras that know nothing about bodies."""
