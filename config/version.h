// What --version and /version report.
#pragma once

#define PAGODA_VERSION "0.1.0"
