#include "group_clusters/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, GroupClusters)
