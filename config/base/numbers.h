// Small integer helpers. The macros evaluate their arguments twice.
#pragma once

#include <sys/param.h> // MIN and MAX

#define DIVIDE_UP(value, unit) (((value) + (unit)-1) / (unit))
#define ROUND_UP(value, unit) (DIVIDE_UP(value, unit) * (unit))
