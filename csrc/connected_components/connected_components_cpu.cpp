#include "connected_components/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, ConnectedComponents)
