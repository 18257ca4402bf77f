/* joined.h: the Riva service includes signatures.h by this name. */
#include "coordinator/audio/signatures.h"
