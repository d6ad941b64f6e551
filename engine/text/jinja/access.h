// Reaching into a value. What is absent is undefined; reaching into that is a failure.
#pragma once

#include "engine/text/jinja/value.h"

// `subject.name`, which prefers a method to a dict's entry.
Value jinja_attribute(Run *run, Value subject, Value name);
// `subject[key]`, which prefers a dict's entry to a method.
Value jinja_item(Run *run, Value subject, Value key);
// `subject[start:stop:step]`. Any of the three may be none.
Value jinja_slice(Run *run, Value subject, Value start, Value stop, Value step);
// What a loop over it would count.
size_t jinja_length(Run *run, Value value);
