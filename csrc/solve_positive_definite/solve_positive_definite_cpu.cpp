#include "solve_positive_definite/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, SolvePositiveDefinite)
