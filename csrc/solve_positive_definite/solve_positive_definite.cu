#include "solve_positive_definite/algorithm.h"

MESHATTN_EXPORT(cuda, SolvePositiveDefinite)
