// Tries a device out on one random layer, with a prompt and then a decode. An error names the
// device.
#pragma once

#include "kernels/device.h"

// Fails unless its logits are the reference's, with 16-bit weights and with quantised ones.
Status self_test_results(Device *device, Error *error);
// Fails unless it is faster than the CPU, on a layer too large for a cache.
Status self_test_speed(Device *device, Error *error);
