#include "group_clusters/algorithm.h"

MESHATTN_EXPORT(cuda, GroupClusters)
