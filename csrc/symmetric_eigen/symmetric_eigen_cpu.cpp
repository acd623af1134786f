#include "symmetric_eigen/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, SymmetricEigen)
