#pragma once

// Seconds since 1970, for what is tied to dates. Unlike clock_seconds, it can be set back.
double calendar_seconds(void);
