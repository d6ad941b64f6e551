// /v1/load_lora_adapter and /v1/unload_lora_adapter, as vLLM has them.
#pragma once

#include "server/pipeline/caller.h"

// Each takes over an exchange whose headers have just arrived, unless it refuses the caller.
Status adapter_routes_load(Service *service, HttpExchange *exchange, const Caller *caller,
                           ApiError *error);
Status adapter_routes_unload(Service *service, HttpExchange *exchange, const Caller *caller,
                             ApiError *error);
// Answers the calls whose loads have ended, or all of them once the server is stopping.
void adapter_routes_resume(Service *service);
