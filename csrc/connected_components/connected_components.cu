#include "connected_components/algorithm.h"

MESHATTN_EXPORT(cuda, ConnectedComponents)
