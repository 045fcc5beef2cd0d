#include "cpu/device.h"
