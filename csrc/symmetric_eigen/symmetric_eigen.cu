#include "symmetric_eigen/algorithm.h"

MESHATTN_EXPORT(cuda, SymmetricEigen)
