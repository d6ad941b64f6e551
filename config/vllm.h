// vLLM's flags and variables for which Pagoda has no setting. One that only tunes what Pagoda lacks
// or does not need is passed over, with a line in the log. One that would change a reply, or who
// may call, is refused.
#pragma once

#include "config/settings.h"

// `own`, and then an option for each of those flags. Their target is the Settings, whose strings
// hold their names. The caller frees the items.
OptionTable vllm_extend_options(OptionTable own, Settings *settings);

// Before Pagoda's own flags, variables and file, which win over these.
Status vllm_read_environment(char *const *environment, Settings *settings, Error *error);

// The parsers of --spec-method, --spec-model and --speculative-config. Their field is the whole of
// the Settings.
OptionParser vllm_parse_method, vllm_parse_draft_model, vllm_parse_speculation;

// Once all the settings are read: judges those that depend on others, and logs what is passed over.
Status vllm_finish(Settings *settings, Error *error);
void vllm_log_passed_over(const Settings *settings);

// Whether vLLM has a parser of tool calls, or of reasoning, by this name.
bool vllm_has_parser(const char *name);
