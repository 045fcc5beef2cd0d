#include "loop/index.h"
